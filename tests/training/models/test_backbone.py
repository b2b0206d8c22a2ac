import pytest
import timm
import torch

from detsan.errors import DetsanError
from detsan.training.models import BackboneChoice, find_weights
from detsan.training.models.backbone import Backbone


@pytest.mark.parametrize("name", ["resnet10t", "convnext_atto", "mobilenetv3_small_050"])
def test_weights_come_from_a_classifiers_file(name, tmp_path):
    classifier = timm.create_model(name)
    torch.save(classifier.state_dict(), tmp_path / "weights.pt")
    backbone = Backbone(BackboneChoice(name), (8, 16), tmp_path / "weights.pt")

    first = next(backbone.parameters())
    assert torch.equal(first, next(classifier.parameters()))
    assert not first.requires_grad
    assert any(parameter.requires_grad for parameter in backbone.parameters())
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.modules())
    assert [maps.shape[-1] for maps in backbone(torch.rand(1, 3, 64, 64))] == [8, 4]


def test_an_untrained_backbone_freezes_nothing():
    backbone = Backbone(BackboneChoice("resnet10t", pretrained=False), (4, 8), None)
    assert all(parameter.requires_grad for parameter in backbone.parameters())
    assert any(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.modules())


def test_a_file_of_other_weights_is_refused(tmp_path):
    torch.save({"head.weight": torch.ones(1)}, tmp_path / "other.pt")
    (tmp_path / "text.pt").write_text("hello")
    with pytest.raises(DetsanError, match="does not hold weights of resnet10t"):
        Backbone(BackboneChoice("resnet10t"), (8,), tmp_path / "other.pt")
    with pytest.raises(DetsanError, match="is not a PyTorch or safetensors"):
        Backbone(BackboneChoice("resnet10t"), (8,), tmp_path / "text.pt")
    with pytest.raises(DetsanError, match="no weights file"):
        find_weights(tmp_path / "absent.pt")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18x", "Did you mean resnet18"),
        ("resnet18.no_such_tag", "cannot use resnet18.no_such_tag"),
        ("vit_tiny_patch16_224", "images of any size"),
    ],
)
def test_an_unsupported_backbone_is_refused(name, message):
    with pytest.raises(DetsanError, match=message):
        Backbone(BackboneChoice(name), (8, 16), None)
