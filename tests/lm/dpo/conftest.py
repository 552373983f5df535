import json

import pytest

from tests.support.preferences import save_chat_model


@pytest.fixture
def write(tmp_path):
    def write_records(records, name="pairs.jsonl"):
        (tmp_path / name).write_text("".join(f"{json.dumps(record)}\n" for record in records))
        return str(tmp_path / name)

    return write_records


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("base"))
