"""The feature map, critic, learning rule and exploration noise of `ChaoticActorCritic`."""
