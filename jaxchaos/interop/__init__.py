"""Tasks as Gymnasium environments, for use with other libraries' agents."""
