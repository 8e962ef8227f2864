"""What a fit can be asked: one class in `fits`, and a module for each subject."""
