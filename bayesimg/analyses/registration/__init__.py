"""Linear registration within and across contrasts."""
