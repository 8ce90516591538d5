import pytest

from trunkline_worker.telemetry.gpu_specs import find_gpu_spec


@pytest.mark.parametrize(
    ("driver_name", "name"),
    [
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("NVIDIA B200", "B200"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100 80GB PCIe", "A100-PCIe"),
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA GB200", None),
    ],
)
def test_a_card_is_not_taken_for_one_with_a_similar_name(driver_name, name):
    assert getattr(find_gpu_spec(driver_name), "name", None) == name
