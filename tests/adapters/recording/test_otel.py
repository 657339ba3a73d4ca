"""Live spans, as a real OTLP/HTTP receiver and an app's own provider get them."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import tracegym
from tests.adapters.recording.agents import LANGCHAIN, SYSTEM
from tests.adapters.recording.pausing import Middleware
from tests.manual.pages import blocks
from tests.recorders.redaction.fakes import ADDRESS
from tests.scripted import say
from tracegym.core.episode import Episode, Sink, open_recorder
from tracegym.recorders.otel import provider_for


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            self.server.requests.append(ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.requests, self.url = [], f"http://127.0.0.1:{self.server_port}"
        self.store = f"otel:{self.url}"

    def spans(self):
        provider_for(self.url).force_flush()
        resources = [each for request in self.requests for each in request.resource_spans]
        return [span for each in resources for scope in each.scope_spans for span in scope.spans]


def fields(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.fixture
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        provider_for(server.url).shutdown()
        provider_for.cache_clear()
        server.shutdown()


def test_a_run_goes_to_a_store_and_as_one_trace_to_a_collector(framework, server, collector, stored):
    agent = tracegym.record(framework.agent(server.url), ["traces.db", collector.store])
    framework.ask(agent, "What does tea cost?")
    [run], (*children, root) = stored(), collector.spans()
    names = ["chat small", "chat small", "execute_tool price", "execute_tool stock"]
    assert (sorted(span.name for span in children), root.name) == (names, "invoke_agent clerk")
    assert {(span.trace_id, span.parent_span_id) for span in children} == {(root.trace_id, root.span_id)}
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in children)
    assert (fields(root)["tracegym.trajectory.id"], root.parent_span_id) == (run.id, b"")
    last = fields(children[-1])
    system, _, calling, result, _ = json.loads(last["gen_ai.input.messages"])
    assert system == {"role": "system", "parts": [{"type": "text", "content": SYSTEM}]}
    assert calling["parts"][-2] == {
        "type": "tool_call",
        "id": "a",
        "name": "price",
        "arguments": {"item": "tea"},
    }
    assert result["parts"] == [{"type": "tool_call_response", "id": "a", "response": "tea costs 3"}]
    [reply] = json.loads(last["gen_ai.output.messages"])
    assert (reply["parts"][0]["content"], reply["finish_reason"]) == ("Tea costs 3.", "stop")
    assert (last["gen_ai.usage.input_tokens"], last["gen_ai.request.temperature"]) == (7, 0.5)
    assert [tool["name"] for tool in json.loads(last["gen_ai.tool.definitions"])] == ["price", "stock"]
    assert [span.name for span in children if span.status.code == 2] == ["execute_tool stock"]


def test_a_step_is_sent_while_the_run_goes_on_and_a_late_score_doubles_nothing(collector):
    episode = Episode(Sink(collector.store), "ticket-42", tags={"queue": "shop\ud800"})
    episode.add_step(tracegym.Step(messages=[], output=say("half a pair: \ud800")))
    assert [span.name for span in collector.spans()] == ["chat"]
    episode.finish("agent_error", error="It broke.")
    episode.score(1)
    episode.score(1)
    _, root, score = collector.spans()
    assert (root.status.message, fields(root)["error.type"]) == ("It broke.", "agent_error")
    assert (fields(root)["tracegym.task.id"], fields(root)["tracegym.tag.queue"]) == (
        "ticket-42",
        "shop\ufffd",
    )
    assert (fields(score)["gen_ai.evaluation.score.value"], score.parent_span_id) == (1, root.span_id)


def test_closing_ends_and_sends_an_unfinished_run(collector):
    recorder = open_recorder(collector.store)
    Episode(Sink(recorder))
    recorder.close()
    assert collector.requests
    assert [fields(span)["tracegym.status"] for span in collector.spans()] == ["interrupted"]


def test_a_resumed_run_stays_one_trace_with_each_call_once(url, collector):
    app = Middleware(url, stores=["traces.db", collector.store])
    app.start()
    app.resume()
    app.resume()
    spans = collector.spans()
    assert [sum(span.name.startswith(kind) for span in spans) for kind in ("chat", "execute", "invoke")] == [
        4,
        3,
        3,
    ]
    assert len({span.trace_id for span in spans}) == 1


@pytest.mark.parametrize("redact", [True, False])
def test_content_can_be_redacted_or_left_out(redact, server, collector, monkeypatch):
    monkeypatch.setenv("TRACEGYM_REDACTION_KEY", "k" * 32)
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", str(redact))
    LANGCHAIN.ask(
        tracegym.record(LANGCHAIN.agent(server.url), collector.store, redact=redact), f"I am {ADDRESS}"
    )
    spans = collector.spans()
    assert (len(spans), ADDRESS in str(spans), "tea" in str(spans)) == (5, False, redact)


def test_the_spans_import_as_the_run_that_they_were(server, collector, stored):
    with tracegym.episode(["traces.db", collector.store]) as episode:
        LANGCHAIN.ask(tracegym.record(LANGCHAIN.agent(server.url), None), "What does tea cost?")
        episode.score(1)
    collector.spans()
    Path("spans.jsonl").write_text(
        "".join(json.dumps(MessageToDict(each)) + "\n" for each in collector.requests)
    )
    tracegym.import_traces(["spans.jsonl"], store="again.db")
    [run], [again] = stored(), stored("again.db")
    kept = {"agent", "model", "tools", "output", "usage", "sampling"}
    assert [step.model_dump(include=kept) for step in again.steps] == [
        step.model_dump(include=kept) for step in run.steps
    ]
    assert (again.answer, again.solved, len(again.tool_results)) == (run.answer, True, 2)


@pytest.mark.parametrize(
    "address", ["localhost:4318", "grpc://127.0.0.1:4317", "http://", "http://127.0.0.1:x"]
)
def test_a_wrong_address_is_named(address):
    with pytest.raises(tracegym.InputError, match="not an OTLP/HTTP address"):
        open_recorder(f"otel:{address}")


WITH_OWN_PROVIDER = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter("http://localhost:4318/v1/traces")))
trace.set_tracer_provider(provider)

agent = tracegym.record(create_agent(model, []), store="otel:")
with trace.get_tracer("soc").start_as_current_span("handle request"):
    agent.invoke({"messages": [("user", "And db-1?")]})
"""


@pytest.mark.heavy
def test_the_manuals_examples_send_before_the_program_ends(server, collector):
    """In a process of its own, since a tracer provider can be set only once."""
    start = (
        "import tracegym\nfrom tracegym.core.episode import Episode, Sink\nEpisode(Sink('otel:'))\n"
        "from langchain.agents import create_agent\nfrom langchain_openai import ChatOpenAI\n"
        f"model = ChatOpenAI(base_url={server.url!r}, api_key='none')\n"
    )
    code = start + "".join([*blocks("docs/recording.md", "python"), WITH_OWN_PROVIDER]).replace(
        "http://localhost:4318", collector.url
    )
    environment = os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0 and done.stderr.count("the app has no tracer provider") == 1, done.stderr
    spans = collector.spans()
    [request] = [span for span in spans if span.name == "handle request"]
    parents = sorted(span.parent_span_id for span in spans if span.name.startswith("invoke_agent"))
    assert parents == [b"", request.span_id]
