"""Any `torch.nn.Module` as a JAX function: exported to a graph, interpreted, and proved equal."""
