import contextlib
import io
import tempfile
import unittest
from dataclasses import replace
from pathlib import Path

from judge.__main__ import main
from judge.calls import Call
from judge.deviations import Deviation

from .support import encoded


def entry(reply: bytes) -> bytes:
    head = {
        "cloud": "gce",
        "test": "routes::lists",
        "agent": None,
        "method": "GET",
        "path": "/compute/v1/projects/moor/global/routes",
        "query": "",
        "status": 200,
        "lengths": [0, len(reply)],
    }
    return encoded(head) + b"\n" + reply


def run(transcript: bytes, *flags: str) -> tuple[int, str]:
    said = io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "gce.calls").write_bytes(transcript)
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            return main([folder, *flags]), said.getvalue()


class Command(unittest.TestCase):
    def test_right_calls_pass(self) -> None:
        code, said = run(entry(b"{\n}") + entry(b"{}"), "--partial")
        self.assertEqual(code, 0)
        self.assertIn("gce: judged 2 calls", said)

    def test_a_finding_fails_and_names_its_test(self) -> None:
        code, said = run(entry(b"{}") + entry(b'{"item": []}'), "--partial")
        self.assertEqual(code, 1)
        self.assertIn("gce routes.list: reply.item is unknown", said)
        self.assertIn("routes::lists", said)

    def test_every_cloud_must_have_been_called(self) -> None:
        self.assertEqual(run(b"")[0], 2)
        code, said = run(entry(b"{}"))
        self.assertEqual(code, 2)
        self.assertIn("no call to aws, azure", said)

    def test_a_cut_transcript_fails(self) -> None:
        self.assertEqual(run(entry(b"{}")[:-1], "--partial")[0], 2)


class Deviations(unittest.TestCase):
    def test_one_covers_only_its_own_finding(self) -> None:
        deviation, call = Deviation("gce *: reply.a[] is unknown", ""), Call("gce", "GET", "/")
        self.assertTrue(deviation.covers("gce routes.get: reply.a[] is unknown", call))
        self.assertFalse(deviation.covers("gce routes.get: reply.a[] is no string", call))

    def test_one_for_a_test_covers_no_other(self) -> None:
        deviation = Deviation("*", "", test="::sends_junk")
        call = Call("gce", "GET", "/", test="routes::sends_junk")
        self.assertTrue(deviation.covers("any", call))
        self.assertFalse(deviation.covers("any", replace(call, test="routes::lists")))

    def test_one_for_another_program_does_not_cover_ours(self) -> None:
        deviation, call = Deviation("*", "", agent="go/"), Call("gce", "GET", "/", agent="go/1")
        self.assertTrue(deviation.covers("any", call))
        self.assertFalse(deviation.covers("any", replace(call, agent="kubemoor/1")))
