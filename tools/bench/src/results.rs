//! The samples, kept one to a line as they come, so that a session that is cut off can go on.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::plan::Run;

/// One sample's figures, each under a name that says its unit.
pub(crate) type Figures = BTreeMap<String, f64>;

pub(crate) fn figures<const N: usize>(named: [(&str, f64); N]) -> Figures {
    named.map(|(name, value)| (name.to_owned(), value)).into()
}

/// The same figures, as those of one part of a sample.
pub(crate) fn prefixed(part: &str, figures: Figures) -> Figures {
    let rename = |(name, value)| (format!("{part}: {name}"), value);
    figures.into_iter().map(rename).collect()
}

#[derive(Serialize, Deserialize)]
struct Sample {
    run: Run,
    figures: Figures,
}

/// One figure over all the samples of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Spread {
    pub(crate) median: f64,
    pub(crate) least: f64,
    pub(crate) most: f64,
    pub(crate) samples: usize,
}

impl Spread {
    pub(crate) fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let (least, most, samples) = (*values.first()?, *values.last()?, values.len());
        Some(Self {
            median: values[(samples - 1) / 2].midpoint(values[samples / 2]),
            least,
            most,
            samples,
        })
    }
}

#[derive(Default)]
pub(crate) struct Results {
    file: Option<File>,
    samples: RefCell<BTreeMap<Run, Vec<Figures>>>,
}

impl Results {
    pub(crate) fn open(path: Option<&Path>) -> Result<Self> {
        let mut results = Self::default();
        let Some(path) = path else { return Ok(results) };
        let flag = format!("--results {}", path.display());
        let mut options = File::options();
        let file = options.read(true).append(true).create(true).open(path);
        let (mut file, mut text) = (file.context(flag.clone())?, String::new());
        file.read_to_string(&mut text).context(flag.clone())?;
        for (number, line) in (1..).zip(text.lines()) {
            let Sample { run, figures } =
                serde_json::from_str(line).with_context(|| format!("{flag}, line {number}"))?;
            results.add(run, figures)?;
        }
        results.file = Some(file);
        Ok(results)
    }

    pub(crate) fn add(&self, run: Run, figures: Figures) -> Result<()> {
        let sample = Sample { run, figures };
        if let Some(mut file) = self.file.as_ref() {
            // In one write, so that several sessions can share the file.
            let line = serde_json::to_string(&sample)? + "\n";
            file.write_all(line.as_bytes())?;
        }
        let mut samples = self.samples.borrow_mut();
        samples.entry(sample.run).or_default().push(sample.figures);
        Ok(())
    }

    pub(crate) fn count(&self, run: &Run) -> usize {
        self.samples.borrow().get(run).map_or(0, Vec::len)
    }

    pub(crate) fn runs(&self) -> Vec<Run> {
        self.samples.borrow().keys().cloned().collect()
    }

    pub(crate) fn names(&self, run: &Run) -> BTreeSet<String> {
        let samples = self.samples.borrow();
        let samples = samples.get(run).into_iter().flatten();
        samples.flat_map(|it| it.keys().cloned()).collect()
    }

    /// A sample that lacks the figure counts as 0: a call that was never made has no entry.
    pub(crate) fn spread(&self, run: &Run, name: &str) -> Option<Spread> {
        let samples = self.samples.borrow();
        let samples = samples.get(run)?;
        samples.iter().find(|it| it.contains_key(name))?;
        let value = |it: &Figures| it.get(name).copied().unwrap_or_default();
        Spread::of(samples.iter().map(value).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Contender, Work};

    #[test]
    fn a_later_session_goes_on_from_the_file() {
        let folder = kubemoor_lab::Scratch::new().unwrap();
        let path = folder.path().join("results");
        let run = Run {
            work: Work::Nodes,
            size: 5,
            quotas: true,
            cloud: "aws".into(),
            contender: Contender::Kubemoor,
        };
        let mut medians = Vec::new();
        for seconds in [9.0, 1.0, 2.0] {
            let results = Results::open(Some(&path)).unwrap();
            let sample = figures([("seconds", seconds)]);
            results.add(run.clone(), sample).unwrap();
            medians.push(results.spread(&run, "seconds").unwrap().median);
            assert_eq!(results.spread(&run, "reads"), None);
        }
        assert_eq!(medians, [9.0, 5.0, 2.0]);

        let damaged = folder.write("damaged", "{\n").unwrap();
        let error = Results::open(Some(&damaged)).err().unwrap();
        assert!(error.to_string().ends_with("damaged, line 1"), "{error}");
    }
}
