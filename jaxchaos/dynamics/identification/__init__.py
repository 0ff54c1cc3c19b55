"""System identification: fitting a reservoir model to measured time series."""
