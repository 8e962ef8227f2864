"""Files and tables become validated columns and design matrices."""
