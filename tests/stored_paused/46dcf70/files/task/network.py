
from torch import nn


def network(width, norm):
    middle = nn.BatchNorm1d(width) if norm else nn.Identity()
    model = nn.Sequential(nn.Linear(4, width), middle, nn.Tanh(), nn.Dropout(0.1 * norm), nn.Linear(width, 1))
    model[0].unused = nn.Parameter(model[0].bias.detach().clone())
    return model
