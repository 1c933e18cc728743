use kubemoor_model::services::Ingress;
use serde_json::json;

use super::*;

/// One Service, whose writes all land.
struct Trial {
    standings: Standings,
    record: ServiceRecord,
    start: Instant,
}

impl Trial {
    fn new(has_address: bool) -> Self {
        let mut record = ServiceRecord::from_json(json!({}), json!({"type": "LoadBalancer"}));
        let address = has_address.then(|| Ingress::Ip("192.0.2.1".into()));
        Arc::make_mut(&mut record.service).ingress.extend(address);
        Self {
            standings: Standings::new(Arc::default()),
            record,
            start: Instant::now(),
        }
    }

    /// Whether `finding`, at this second, costs a write.
    fn writes(&mut self, second: u64, finding: Finding) -> bool {
        let mut response = Some(Response {
            finding,
            ..Response::default()
        });
        let now = self.start + Duration::from_secs(second);
        (self.standings).review(&self.record, true, &mut response, now);
        let edits = response.unwrap().edits;
        for edit in &edits {
            edit.patch.apply(&mut self.record);
        }
        !edits.is_empty()
    }

    fn state(&self) -> Option<ServiceState> {
        self.record.not_ready.as_ref().map(|it| it.state)
    }
}

fn waiting() -> Finding {
    Finding::Waiting("an address".into())
}

#[test]
fn only_a_long_wait_is_pending() {
    let mut new = Trial::new(false);
    assert!(!new.writes(0, Finding::Unread) && !new.writes(119, waiting()));
    assert!(new.writes(120, waiting()));
    assert_eq!(new.state(), Some(ServiceState::Pending));
    assert!(!new.writes(200, Finding::Waiting("a rule".into())));
    assert!(new.writes(300, Finding::Served) && new.state().is_none());
}

#[test]
fn neither_a_restart_nor_a_blip_nor_steady_work_marks_a_service_in_use() {
    let (mut served, down) = (Trial::new(true), || Finding::Unreadable("503".into()));
    for (second, finding) in [
        (0, Finding::Unread),
        (500, Finding::Unread),
        (501, down()),
        (530, down()),
        (531, Finding::Served),
        (600, waiting()),
        (900, waiting()),
        (901, down()),
    ] {
        assert!(!served.writes(second, finding), "at {second}");
    }
    assert!(served.writes(931, down()));
    assert_eq!(served.state(), Some(ServiceState::Failing));
}

#[test]
fn a_lasting_failure_is_written_once_and_a_new_cause_soon() {
    let mut new = Trial::new(false);
    let denied = |at: u64| Finding::WriteFailed(format!("403 Denied (request abcd-{at:x}f0)"));
    let writes = (0..3600).filter(|at| match at % 10 {
        9 => new.writes(*at, waiting()),
        _ => new.writes(*at, denied(*at)),
    });
    assert_eq!(Vec::from_iter(writes), [0]);
    let worded = |word: &str| Finding::WriteFailed(format!("403 {word}"));
    assert!(new.writes(3600, worded("Quota")));
    assert!(!new.writes(3601, worded("Policy")) && new.writes(3631, worded("Policy")));
}

#[test]
fn a_new_leader_keeps_a_true_condition_and_follows_an_edit_at_once() {
    let (mut trial, refused) = (Trial::new(true), |why: &str| Finding::Refused(why.into()));
    assert!(trial.writes(0, refused("port 1")));
    trial.standings = Standings::new(Arc::default());
    assert!(!trial.writes(1, Finding::Unread) && !trial.writes(2, refused("port 1")));
    assert!(trial.writes(3, refused("protocol 1")));
    assert!(!trial.writes(4, refused("protocol 2")) && trial.writes(34, refused("protocol 2")));
    assert!(trial.writes(35, Finding::Released) && trial.state().is_none());
}

#[test]
fn an_edit_of_a_long_refused_service_does_not_make_it_pending() {
    let (mut new, refused) = (Trial::new(false), || Finding::Refused("a port".into()));
    assert!(new.writes(0, refused()));
    assert!(!new.writes(900, Finding::Unread) && !new.writes(901, refused()));
}

#[test]
fn someone_who_keeps_removing_the_condition_starts_no_fight() {
    let mut trial = Trial::new(false);
    let writes = (0..3600).filter(|at| {
        trial.record.not_ready = None;
        trial.writes(*at, Finding::Refused("a port".into()))
    });
    assert_eq!(writes.count(), 15);
}

#[test]
fn a_service_that_is_not_ours_loses_both_conditions_and_costs_no_memory() {
    let mut trial = Trial::new(false);
    assert!(trial.writes(0, Finding::WriteFailed("403".into())));
    trial.record.write_failure = Some("403".into());
    for expected in [2, 0] {
        let mut response = None;
        (trial.standings).review(&trial.record, false, &mut response, trial.start);
        let edits = response.unwrap_or_default().edits;
        assert_eq!(edits.len(), expected);
        for edit in edits {
            edit.patch.apply(&mut trial.record);
        }
    }
    assert!(trial.standings.entries.is_empty());
}

#[test]
fn an_exposure_outlasts_a_cloud_that_cannot_be_read() {
    let mut served = Trial::new(true);
    assert!(served.writes(0, Finding::Exposed("anyone".into())));
    assert!(!served.writes(100, Finding::Unreadable("503".into())));
    assert_eq!(served.state(), Some(ServiceState::Exposed));
}

#[test]
fn a_narrowing_that_takes_too_long_is_an_exposure() {
    let (mut served, narrowing) = (Trial::new(true), || Finding::Narrowing("anyone".into()));
    assert!(!served.writes(0, narrowing()) && !served.writes(119, narrowing()));
    assert!(served.writes(120, narrowing()));
    assert_eq!(served.state(), Some(ServiceState::Exposed));
}
