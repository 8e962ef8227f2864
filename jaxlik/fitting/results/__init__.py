"""What a fit can be asked, as mixins that `Fit` and `Fits` share."""
