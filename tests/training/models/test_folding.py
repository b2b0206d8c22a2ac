import copy

import pytest
import timm
import torch
from timm.layers.norm_act import freeze_batch_norm_2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from detsan.training.models.backbone import FoldedConv, fold_frozen_norms


def frozen(network):
    """With statistics far from those of a new norm, which would hide a wrong fold."""
    torch.manual_seed(0)
    network = freeze_batch_norm_2d(network).double()
    for buffer in network.buffers():
        buffer.uniform_(0.5, 1.5)
    return network


def folded_copy(network):
    network = copy.deepcopy(network)
    fold_frozen_norms(network)
    return network


def folds(network):
    return sum(isinstance(module, FoldedConv) for module in network.modules())


@pytest.mark.parametrize("name", ["resnet10t", "resnet14t", "regnetx_002", "resnetv2_50"])
def test_folding_keeps_outputs_gradients_and_the_state_dict(name):
    plain = frozen(timm.create_model(name, features_only=True, out_indices=[1, 2]))
    folded, images = folded_copy(plain), torch.rand(1, 3, 32, 32).double()
    results = []
    for network in (plain, folded):
        outputs = network(images)
        gradients = torch.autograd.grad(outputs[-1].square().sum(), list(network.parameters()))
        results.append((outputs, gradients, network.state_dict()))
    torch.testing.assert_close(*results)
    assert list(plain.state_dict()) == list(folded.state_dict())
    assert bool(folds(folded)) == (name != "resnetv2_50")  # whose norms come first


def test_every_norm_of_a_resnet_is_folded():
    folded = folded_copy(frozen(timm.create_model("resnet18", features_only=True)))
    assert not any(isinstance(module, FrozenBatchNorm2d) for module in folded.modules())


def test_a_copy_uses_the_statistics_loaded_into_it():
    plain = frozen(nn.Sequential(nn.Conv2d(3, 4, 3, bias=True), nn.BatchNorm2d(4)))
    folded, images = copy.deepcopy(folded_copy(plain)), torch.rand(1, 3, 8, 8).double()
    plain[1].running_var *= 3
    folded.load_state_dict(plain.state_dict())
    torch.testing.assert_close(folded(images), plain(images))


def test_a_trainable_norm_is_not_folded():
    assert not folds(folded_copy(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))))
