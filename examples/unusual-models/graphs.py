"""A classifier of graphs, with PyTorch Geometric."""

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, global_mean_pool

import limpet

model = GCN(in_channels=3, hidden_channels=8, num_layers=2, out_channels=2)


def ring(nodes):
    edges = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
    return Data(x=torch.randn(nodes, 3), edge_index=edges, y=torch.tensor([nodes % 2]))


def classify(model, graphs):
    return global_mean_pool(model(graphs.x, graphs.edge_index), graphs.batch), graphs.y


batches = DataLoader([ring(nodes) for nodes in (3, 6, 4, 5, 3)], batch_size=3)
penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=100.0)
penalty.consolidate(batches, forward=classify)
