import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.agent.api.tiny import save_tiny
from tests.harness import serving

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# A random model with a short context, since a request may ask for 128 answers that each fill it.
CONTEXT = 128


@pytest.mark.timeout(3600)
def test_no_request_made_from_our_description_gets_a_server_error(baton, tmp_path):
    with serving(save_tiny(tmp_path / "tiny", CONTEXT), "--slices", 2, baton=baton) as node:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{node.url}/openapi.json",
            "--checks",
            CHECKS,
        ]
        command += ["--header", f"Authorization: Bearer {node.key}", "--request-timeout", "300", "--max-redirects", "0"]
        command += [
            "--max-examples",
            "100",
            "--seed",
            "0",
            "--suppress-health-check",
            "all",
        ]
        hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzzing.py"))}
        subprocess.run(command, cwd=tmp_path, env=os.environ | hooks, check=True)
        assert "Traceback" not in node.output
        assert [part["restarts"] for part in node.deployment()["slices"]] == [0, 0]
    answers = Counter((tmp_path / "answers").read_text().splitlines())
    print(answers)
    for path in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/tokenize", "/detokenize"):
        assert answers[f"{path} 200"] and answers[f"{path} 400"]
