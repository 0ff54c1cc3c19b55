"""Control tasks on chaotic maps, flows, a delay equation and a spatially extended field."""
