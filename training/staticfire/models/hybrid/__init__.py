"""The hybrid autoregressive and masked-diffusion model."""
