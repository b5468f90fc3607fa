"""Shape and appearance models: training, segmentation and group analysis."""
