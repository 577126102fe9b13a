"""States with incidents in them, from traffic of any date and with no daemon to wait for."""

from dnsguard.config import Config
from dnsguard.core.health import Health
from dnsguard.detect.stored_incidents import save_incident
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.store.store import Store
from dnsguard.triage.verdicts import give_verdict
from tests.helpers.support import batch_of, pipeline


def watch(state, packets, verdict=None):
    """Store what the daemon would have. Give each incident the verdict, and return all ids."""
    batch = batch_of(packets).sorted_by_time()
    seconds = (batch.rows["time"] // 10**9).tolist()
    with Store(state, access="write") as store:
        recorder = HistoryRecorder(store.history.add)
        run = pipeline(store.model(), Config(), store.secret, recorder.add)
        list(run.run([batch]))
        recorder.flush()
        for hour in {second // 3600 for second in seconds}:
            store.health.add(hour * 3600, Health(queries=1))
        ids = []
        for alert in run.close_incidents():
            save_incident(store, alert.incident)
            ids += [member.id for member in alert.incident.members]
            if verdict:
                give_verdict(
                    store,
                    Config(),
                    store.incidents.by_id_prefix(ids[-1]),
                    verdict,
                    "",
                    seconds[-1] + 1,
                )
    return ids
