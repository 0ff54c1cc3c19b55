"""Classical controllers and control metrics."""
