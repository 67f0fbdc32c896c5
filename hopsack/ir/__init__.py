"""What the layers exchange: types, indices, the fusion graph, tile IR, kernel IR and launch specs."""
