"""`Model`, `Ensemble`, `Recipe` and `Comparer` behind one `Predictor` interface."""
