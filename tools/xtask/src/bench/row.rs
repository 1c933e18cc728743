//! Figures, their ratios, and whether each target holds.

/// Upstream's program as it ships.
pub(super) const UPSTREAM: &str = "upstream";
/// Upstream's program with more workers and calls, and shorter timers.
pub(super) const TUNED: &str = "upstream tuned";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Bytes,
    Seconds,
    Milliseconds,
    Count,
}

impl Unit {
    fn show(self, value: f64) -> String {
        match self {
            Self::Bytes => format!("{:.1} MiB", value / f64::from(1 << 20)),
            Self::Seconds => format!("{value:.2} s"),
            Self::Milliseconds => format!("{value:.1} ms"),
            Self::Count => format!("{}", (value * 10.0).round() / 10.0),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    None,
    AtMost(f64),
    /// At most this many times the other's figure.
    Times(f64),
    /// At most one part in this many of the other's figure.
    Part(u32),
}

/// One of our figures, and the figure that it is compared with.
pub(super) struct Row {
    pub(super) measure: &'static str,
    pub(super) unit: Unit,
    pub(super) ours: f64,
    pub(super) other: Option<(&'static str, f64)>,
    pub(super) target: Target,
}

impl Row {
    /// A figure of a `large` run, which may be `factor` times that of a `small` one.
    pub(super) fn growth(
        measure: &'static str,
        unit: Unit,
        [small, large]: [f64; 2],
        factor: f64,
    ) -> Self {
        Self {
            measure,
            unit,
            ours: large,
            other: Some(("small run", small)),
            target: Target::Times(factor),
        }
    }

    pub(super) fn ratio(&self) -> Option<f64> {
        let ratio = self.other.map(|(_, figure)| self.ours / figure);
        ratio.filter(|ratio| ratio.is_finite())
    }

    fn verdict(&self) -> &'static str {
        let other = self.other.map(|(_, figure)| figure);
        let limit = match self.target {
            Target::None => return "",
            Target::AtMost(limit) => Some(limit),
            Target::Times(factor) => other.map(|figure| figure * factor),
            Target::Part(parts) => other.map(|figure| figure / f64::from(parts)),
        };
        match limit {
            None => "needs --peer",
            Some(limit) if self.ours <= limit => "holds",
            Some(_) => "MISSED",
        }
    }

    pub(super) fn cells(&self) -> [String; 6] {
        let other = self
            .other
            .map(|(who, figure)| format!("{who} {}", self.unit.show(figure)));
        let ratio = self.ratio();
        let target = match self.target {
            Target::None => String::new(),
            Target::AtMost(limit) => format!("at most {}", self.unit.show(limit)),
            Target::Times(factor) => format!("{} times", (factor * 100.0).round() / 100.0),
            Target::Part(parts) => format!("1/{parts}"),
        };
        [
            self.measure.to_owned(),
            self.unit.show(self.ours),
            other.unwrap_or_default(),
            ratio.map(|ratio| format!("{ratio:.3}")).unwrap_or_default(),
            target,
            self.verdict().to_owned(),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_never_judged_without_its_other_half() {
        let verdict = |ours, other: Option<f64>, target| {
            let other = other.map(|figure| ("upstream", figure));
            Row {
                measure: "",
                unit: Unit::Count,
                ours,
                other,
                target,
            }
            .verdict()
        };
        assert_eq!(verdict(3.0, Some(9.0), Target::Part(3)), "holds");
        assert_eq!(verdict(3.1, Some(9.0), Target::Part(3)), "MISSED");
        assert_eq!(verdict(0.0, None, Target::Part(3)), "needs --peer");
        assert_eq!(verdict(13.0, Some(10.0), Target::Times(1.25)), "MISSED");
        assert_eq!(verdict(0.0, None, Target::AtMost(0.0)), "holds");
    }
}
