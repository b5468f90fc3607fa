"""Phase unwrapping, field mapping and the correction of susceptibility distortion."""
