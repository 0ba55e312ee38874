"""The one flow that runs any stage on a work pool, and the driver's calls about it, which need `connected`."""

import contextlib
from dataclasses import dataclass
from typing import Literal
from uuid import UUID

from prefect import flow, get_client, get_run_logger
from prefect.deployments import run_deployment
from prefect.deployments.runner import EntrypointType, RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Crashed, Failed, State, StateType

from ..core.errors import LongthinkError, StageError, Stopped
from ..infra.orders import Order
from ..infra.secrets import redact
from .prefect_client import prefect_name

_FLOW = "longthink-stage"
Phase = Literal["unknown", "queued", "starting", "running", "cancelled", "failed", "gone"]
_PHASES: dict[StateType, Phase] = {
    StateType.SCHEDULED: "queued",
    StateType.PAUSED: "queued",
    StateType.PENDING: "starting",
    StateType.RUNNING: "running",
    StateType.CANCELLING: "cancelled",
    StateType.CANCELLED: "cancelled",
    StateType.FAILED: "failed",
}


@dataclass(frozen=True)
class FlowRunState:
    phase: Phase
    message: str = ""


@flow(name=_FLOW, persist_result=False)
def make_stage(key: str, order: str, store: str) -> State:
    """Makes the stage that the order describes. `store` is the driver's, for the message if this one differs."""
    from .filling import HandedBack, fill_order

    try:
        record = fill_order(key, order, store, str(flow_run.id))
    except HandedBack as error:
        return Crashed(message=error.message)
    except Stopped as error:
        return Cancelled(message=error.message)
    except LongthinkError as error:
        get_run_logger().error("%s", redact(str(error)))
        return Failed(message=redact(str(error)))
    return Completed(message=f"Made {record.digest[:12]}.")


def pool_types() -> dict[str, str]:
    with get_client(sync_client=True) as client:
        return {pool.name: pool.type for pool in client.read_work_pools()}


def deploy(pool: str, pool_type: str) -> None:
    """One that exists is left alone, with any job variables that its owner gave it."""
    with get_client(sync_client=True) as client, contextlib.suppress(ObjectNotFound):
        client.read_deployment_by_name(f"{_FLOW}/{pool}")
        return
    deployment = RunnerDeployment.from_flow(
        make_stage,
        name=pool,
        work_pool_name=pool,
        entrypoint_type=EntrypointType.MODULE_PATH,
        # With no command, a process worker first starts two more Pythons, to fetch code that is already installed.
        job_variables={"command": "python3 -P -m prefect.engine"} if pool_type == "process" else None,
    )
    deployment.name = pool  # `from_flow` takes it for a file's name, and cuts `a100.large` at the dot
    deployment.apply(_sync=True)  # pyright: ignore[reportCallIssue]


def submit(order: Order, store: str) -> str:
    """The id of the order's flow run. Asking twice starts only one."""
    try:
        started = run_deployment(
            f"{_FLOW}/{order.pool}",
            parameters={"key": order.draft.key, "order": order.id, "store": redact(store)},
            flow_run_name=prefect_name(f"{order.draft.recipe}:{order.draft.stage}"),
            idempotency_key=order.id,
            timeout=0,
            _sync=True,  # pyright: ignore[reportCallIssue]
        )
    except Exception as error:
        cause = redact(f"{type(error).__name__}: {error}").partition("\n")[0]
        raise StageError(f"Prefect did not take the stage: {cause}", fix="Run again once it answers.") from error
    return str(started.id)


def state_of(flow_run_id: str) -> FlowRunState:
    try:
        with get_client(sync_client=True) as client:
            state = client.read_flow_run(UUID(flow_run_id)).state
    except ObjectNotFound:
        return FlowRunState("gone", "Prefect no longer has its flow run.")
    except Exception:  # the stage goes on without the server
        return FlowRunState("unknown")
    return FlowRunState(_PHASES.get(state.type, "gone"), state.message or "") if state else FlowRunState("queued")


def abandon(flow_run_id: str, reason: str, *, crashed: bool) -> None:
    """So that Prefect neither starts it later nor shows it as running for good."""
    if state_of(flow_run_id).phase in ("queued", "starting", "running"):
        with contextlib.suppress(Exception), get_client(sync_client=True) as client:
            client.set_flow_run_state(
                UUID(flow_run_id), (Crashed if crashed else Cancelled)(message=reason), force=True
            )
