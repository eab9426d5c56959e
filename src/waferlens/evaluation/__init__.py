"""A predictor's metrics on labelled data."""
