"""XLA-specific optimisations and workarounds, and all use of unstable JAX interfaces."""
