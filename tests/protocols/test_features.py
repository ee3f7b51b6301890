"""Training on a frozen encoder's cached features, and the ensemble that `branch` predicts with."""

import pytest
import torch
from safetensors.torch import load_file

from medcss.errors import DataError
from medcss.models.encoder import Encoder
from medcss.protocols.benchmark import Benchmark
from medcss.protocols.features import CellNetwork, FeatureCache, PhotoEncoder
from medcss.protocols.layouts import read_photos
from medcss.protocols.learner import ensemble
from medcss.protocols.loader import FeatureCrops, Loader
from medcss.protocols.settings import PAPERS, load_experiment

from .generated import TINY

pytestmark = pytest.mark.usefixtures("no_pictures")

FROZEN = TINY.replace("frozen_encoder = false", "frozen_encoder = true").replace("crop = 32", "crop = 70")


def run(voc, folder, method, photos="", **options):
    """The run's results and last checkpoint. `photos` is a line for that table."""
    folder.mkdir(exist_ok=True)
    (config := folder / "frozen.toml").write_text(FROZEN.replace("[photos]", f"[photos]\n{photos}"))
    results = Benchmark("voc", voc, "18-2", method=method, config=config, **options).run(folder / method)
    return results, load_file(max((folder / method).glob("checkpoints/*")))


@pytest.mark.parametrize("method", sorted(PAPERS.keys() - {"finetune", "lwf", "joint", "star-m"}))
def test_a_published_method_learns_on_cached_features_and_stores_no_encoder(voc, tmp_path, method):
    """SSUL keeps its longer schedule, since its new heads start out claiming the whole background."""
    results, state = run(voc, tmp_path, method, iterations=None if method == "ssul" else 30)
    assert results.steps[0].miou.old > 50
    assert results.miou.new > 10
    assert not [name for name in state if name.startswith("encoder.")]


def test_branch_keeps_the_same_sums_as_moments(voc, tmp_path):
    (_, branch), (_, moments) = (run(voc, tmp_path, method, iterations=1) for method in ("branch", "moments"))
    torch.testing.assert_close({name: branch[name] for name in moments}, moments, rtol=0, atol=0)


def test_a_cache_changes_no_result_and_a_folder_spares_the_encoder(voc, tmp_path, monkeypatch):
    on_disk = 'cache_folder = "../features"'
    _, expected = run(voc, tmp_path / "a", "branch", f"cache_gib = 0\n{on_disk}", iterations=2)
    monkeypatch.setattr(Encoder, "forward", None)
    torch.testing.assert_close(run(voc, tmp_path / "b", "branch", on_disk, iterations=2)[1], expected, rtol=0, atol=0)
    for file in tmp_path.glob("features/*/*"):
        file.write_bytes(b"cut")
    with pytest.raises(DataError, match="cached features are damaged"):
        run(voc, tmp_path / "c", "moments", on_disk)


def test_a_cache_stays_within_its_memory(voc, tiny):
    encoder = PhotoEncoder(load_experiment("voc", "moments", "small", tiny, None, {}))
    photos = read_photos("voc", voc, "validation")
    cache = FeatureCache(encoder, 2.5 * encoder.encode(*photos[0].read()).cells.nbytes / 2**30)
    assert all(torch.equal(cache[photo].cells, encoder.encode(*photo.read()).cells) for photo in photos)
    assert list(cache.held) == list(photos[:2])


@pytest.mark.parametrize("crop", [42, 168])
def test_crops_of_features_keep_colours_under_their_labels_and_can_all_show_a_class(voc, tiny, crop):
    """A crop of 168 pixels is larger than the photographs."""
    experiment = load_experiment(
        "voc", "branch", "small", tiny, None, {"photos": {"crop": crop, "foreground_share": 1}}
    )
    encoder, photos, new = PhotoEncoder(experiment), read_photos("voc", voc, "training"), range(1, 2)
    crops = FeatureCrops(photos, experiment.photos, (0, 0), FeatureCache(encoder, 1), new)
    network, seen = CellNetwork(encoder.widths, experiment.model, crop // 14), []
    network.add_head(1)
    network.decoder.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    for batch in Loader(crops, new, experiment, torch.device("cpu")).epoch():
        assert network(batch.images).logits.shape == batch.targets.shape
        red, labelled = (seen[-1][:, 0] > 0.8) & (seen[-1][:, 1] < -0.7), batch.targets[:, 0] > 0
        assert labelled.any((1, 2)).all()
        assert (red & labelled).sum() / (red | labelled).sum() > 0.7


def test_the_closed_form_settles_the_class_and_the_decoders_the_border():
    """Both decoders claim columns 0 to 19. The closed form sees only the first class, fading out at column 16."""
    columns = torch.arange(40.0).expand(1, 1, 40, 40)
    first = ((26 - columns) / 20).clamp(0, 1)
    solved, claimed = torch.cat([1 - first, first, 0 * first], dim=1), (columns < 20).float()
    labels = ensemble(torch.cat([0.9 * claimed, claimed], dim=1), solved, 0.6).argmax(1, keepdim=True)
    assert torch.equal(labels, claimed.long())
    unseen = torch.cat([torch.ones_like(first), 0 * first], dim=1)
    assert not ensemble(claimed, unseen, 0.3).argmax(1).any()
