"""The Prefect automations that detect zombie runs and alert operators.

A zombie run is one whose process died while its state was Running. Failed and crashed runs are
posted to the webhook in EXPLORA_ALERT_URL as {"text": "..."}, which Slack and Mattermost accept.
Without that variable they are only recorded as events.
"""

import logging
import os
import time
from datetime import datetime, timedelta
from threading import Thread
from typing import Any, cast
from uuid import UUID

from prefect.automations import Automation
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState, DoNothing, SendNotification
from prefect.events.schemas.automations import EventTrigger, Posture
from prefect.states import Crashed
from prefect.types import SecretDict

from explora._util.clock import get_utc_now
from explora.flows.launching.server import query_latest_event

FLOW_RUN_TRIGGER_FILTER: dict[str, Any] = {
    "match": {"prefect.resource.id": "prefect.flow-run.*"},
    "match_related": {"prefect.resource.role": "flow", "prefect.resource.name": "explora-*"},
    "for_each": {"prefect.resource.id"},
}
HEARTBEAT_TIMEOUT = timedelta(seconds=120)  # This is four heartbeat intervals.
HEARTBEAT_TIMEOUT_MESSAGE = "The heartbeat stopped. The next run resumes from the store."

logger = logging.getLogger(__name__)


def install_automations() -> list[str]:
    """Create or update the automations on the configured server, and return their names."""
    return [
        _save_automation(_build_zombie_run_automation()),
        _save_automation(_build_failure_alert_automation(os.environ.get("EXPLORA_ALERT_URL"))),
    ]


def start_zombie_run_monitor() -> None:
    """Call `mark_zombie_runs_crashed` periodically in a daemon thread."""

    def monitor_runs() -> None:
        while True:
            try:
                mark_zombie_runs_crashed(get_utc_now() - HEARTBEAT_TIMEOUT)
            except Exception as error:  # A busy database must not end the thread.
                logger.warning("Could not check for zombie runs: %s", error)
            time.sleep(HEARTBEAT_TIMEOUT.total_seconds() / 2)

    Thread(target=monitor_runs, daemon=True).start()


def mark_zombie_runs_crashed(since: datetime) -> None:
    """Mark as Crashed the unfinished runs of commands that have emitted no event after `since`.

    Such a command was killed together with its embedded server. The automation cannot detect that,
    since it follows only the heartbeats that its own server receives.
    """
    flow_filter = FlowFilter.model_validate({"name": {"like_": "explora-"}})
    run_filter = FlowRunFilter.model_validate(
        {
            "state": {"type": {"any_": ["PENDING", "RUNNING"]}},
            "deployment_id": {"is_null_": True},
            "expected_start_time": {"before_": since},
        }
    )
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_filter=flow_filter, flow_run_filter=run_filter):
            resource_filter = {"id": [f"prefect.flow-run.{run.id}"]}
            if not query_latest_event(client, since, resource=resource_filter):
                client.set_flow_run_state(run.id, Crashed(message=HEARTBEAT_TIMEOUT_MESSAGE))


def _build_event_names(*names: str) -> set[str]:
    return {f"prefect.flow-run.{name}" for name in names}


def _build_zombie_run_automation() -> Automation:
    expected_events = _build_event_names("heartbeat", "Completed", "Failed", "Crashed", "Cancelled")
    trigger = EventTrigger(
        **FLOW_RUN_TRIGGER_FILTER,
        after=_build_event_names("heartbeat"),
        expect=expected_events,
        posture=Posture.Proactive,
        within=HEARTBEAT_TIMEOUT,
    )
    action = ChangeFlowRunState(
        name=None, state=StateType.CRASHED, message=HEARTBEAT_TIMEOUT_MESSAGE, force=False
    )
    return Automation(name="explora-dead-run", trigger=trigger, actions=[action])


def _build_failure_alert_automation(webhook_url: str | None) -> Automation:
    action: DoNothing | SendNotification = DoNothing()
    if webhook_url:
        block = CustomWebhookNotificationBlock(
            name="explora-alerts",
            url="{{url}}",
            json_data={"text": "{{subject}}: {{body}}"},
            headers=None,
            cookies=None,
            secrets=SecretDict({"url": webhook_url}),
        )
        action = SendNotification(
            block_document_id=cast(UUID, block.save("explora-alerts", overwrite=True)),
            subject="explora run {{ flow_run.name }} is {{ flow_run.state.name }}",
            body="{{ flow_run.state.message }}",
        )
    trigger = EventTrigger(
        **FLOW_RUN_TRIGGER_FILTER, expect=_build_event_names("Failed", "Crashed")
    )
    return Automation(name="explora-failed-run", trigger=trigger, actions=[action])


def _save_automation(automation: Automation) -> str:
    try:
        automation.id = cast(Automation, Automation.read(name=automation.name)).id
    except ValueError:  # No automation has this name.
        automation.create()
    else:
        automation.update()
    return automation.name
