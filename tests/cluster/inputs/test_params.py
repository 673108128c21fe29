"""The sampling values in a model's generation_config.json."""

import pytest

from spillover.cluster.inputs.params import read_model_defaults
from spillover.errors import ConfigError

pytestmark = pytest.mark.quick


def read(folder, text):
    (folder / "generation_config.json").write_text(text)
    return read_model_defaults(folder)


def test_numbers_are_read_however_they_are_written(tmp_path):
    defaults = read(tmp_path, '{"temperature": "0.6", "top_k": 20.0, "top_p": 1, "min_p": null, "do_sample": true}')
    assert defaults == {"temperature": 0.6, "top_k": 20, "top_p": 1.0}
    assert type(defaults["top_k"]) is int


@pytest.mark.parametrize(
    ("name", "value"), [("temperature", "NaN"), ("top_k", "2.5"), ("top_p", "95"), ("repetition_penalty", "0")]
)
def test_a_value_that_no_request_could_use_fails_the_start(tmp_path, name, value):
    with pytest.raises(ConfigError, match=f"generation_config.json.*{name}"):
        read(tmp_path, f'{{"{name}": {value}}}')
