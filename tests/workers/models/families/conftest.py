from functools import cache

import pytest

from tests.models import Reference, tiny_model


@pytest.fixture(scope="module")
def tiny_of(tmp_path_factory):
    @cache
    def folder_and_reference(family):
        folder = tiny_model(tmp_path_factory.mktemp(family), family)
        return folder, Reference(folder)

    return folder_and_reference
