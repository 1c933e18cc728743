use kubemoor_model::Subject;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn want(action: Action, resource: &str, part: Part, version: u64) -> Want {
    let change = Change {
        action,
        resource: resource.into(),
        subject: Subject::Node("any".into()),
        reason: String::new(),
        differences: Vec::new(),
    };
    Want::of(&change, part, version)
}

/// A history in which a listener has just been deleted and made again.
fn remade(now: Instant) -> (History, [Want; 2]) {
    let wants = [Action::Delete, Action::Create].map(|it| want(it, "listener", Part::Rest, 1));
    let mut history = History::default();
    for done in 0..2 {
        history.review(&wants[done..], false, now);
        history.note_applied(&wants[done], now);
    }
    (history, wants)
}

#[test]
fn what_we_made_anew_is_not_deleted_again_for_the_same_spec() {
    let start = Instant::now();
    let (mut history, wants) = remade(start);
    // A read that is bridged from our own write may agree for a moment.
    assert!(history.review(&[], true, start + SECOND));
    assert_eq!(history.next_read(start + SECOND), Some(start + PROBATION));
    for later in [PROBATION, STUCK_AFTER, 1000 * STUCK_AFTER] {
        let now = start + later;
        history.review(&wants, false, now);
        assert!(
            wants
                .iter()
                .all(|it| !history.is_due(it, now) && history.forgoes(it))
        );
        assert_eq!(history.error(now).is_some(), later >= STUCK_AFTER);
    }
    let (anew, now) = (
        want(Action::Delete, "listener", Part::Rest, 2),
        start + 1001 * STUCK_AFTER,
    );
    history.review(std::slice::from_ref(&anew), false, now);
    assert!(history.is_due(&anew, now));
}

#[test]
fn drift_after_a_remake_that_held_is_repaired() {
    let start = Instant::now();
    let (mut history, _) = remade(start);
    assert!(!history.review(&[], true, start + PROBATION));
}

#[test]
fn a_limit_on_sources_that_does_not_take_is_never_done_without() {
    for (part, is_forgone) in [(Part::Access, false), (Part::Rest, true)] {
        let (mut history, mut now) = (History::default(), Instant::now());
        let wants = [want(Action::Update, "firewall", part, 1)];
        for _ in 0..=NO_SHOW_PAUSES.len() {
            assert!(history.is_due(&wants[0], now) && !history.forgoes(&wants[0]));
            history.note_applied(&wants[0], now);
            now += 60 * SECOND;
            history.review(&wants, false, now);
        }
        assert!(!history.is_due(&wants[0], now));
        assert_eq!(history.forgoes(&wants[0]), is_forgone);
    }
}

#[test]
fn what_is_reserved_for_each_try_and_released_after_it_keeps_the_tries_pace() {
    let reserve = want(Action::Create, "address", Part::Rest, 1);
    let build = want(Action::Create, "rule", Part::Rest, 1);
    let release = want(Action::Delete, "address", Part::Upkeep, 1);
    let over_quota = CloudError::new(ErrorClass::Invalid, "QUOTA_EXCEEDED");
    let (mut history, start) = (History::default(), Instant::now());
    let plans = [vec![reserve, build.clone()], vec![build], vec![release]];
    let (mut turn, mut tries) = (0, 0);
    for now in (0..600).map(|seconds| start + seconds * SECOND) {
        let plan = &plans[turn % 3];
        history.review(plan, false, now);
        match (history.is_due(&plan[0], now), turn % 3) {
            (false, _) => continue,
            (true, 1) => {
                history.note_failed(&plan[0], (&over_quota, false), 30 * SECOND, now);
                tries += 1;
            }
            (true, _) => history.note_applied(&plan[0], now),
        }
        turn += 1;
    }
    assert!((15..30).contains(&tries), "{tries}");
}

#[test]
fn a_revocation_is_tried_again_though_another_rule_was_added_beside_it() {
    let [revoke, admit] =
        [Action::Delete, Action::Create].map(|it| want(it, "rules", Part::Access, 1));
    let (mut history, start) = (History::default(), Instant::now());
    history.note_applied(&revoke, start);
    history.note_applied(&admit, start);
    let now = start + NO_SHOW_PAUSES[0];
    history.review(std::slice::from_ref(&revoke), false, now);
    assert!(history.is_due(&revoke, now));
}

#[test]
fn each_part_of_one_resource_backs_off_alone() {
    let wants = [(Part::Backends, 7), (Part::Upkeep, 1)];
    let wants = wants.map(|(part, version)| want(Action::Update, "balancer", part, version));
    let (mut history, now) = (History::default(), Instant::now());
    let denied = CloudError::new(ErrorClass::Denied, "no tags");
    history.note_failed(&wants[1], (&denied, false), 30 * SECOND, now);
    history.review(&wants, false, now);
    assert_eq!(wants.map(|it| history.is_due(&it, now)), [true, false]);
}
