//! Text that a test pins in its crate's `fixtures/snapshots/`.

use std::{fmt::Write as _, fs, io, path::Path};

use kubemoor_model::{Change, services::Service};

/// The lines of one snapshot.
#[derive(Default)]
pub struct Snapshot(Vec<String>);

impl FromIterator<String> for Snapshot {
    fn from_iter<I: IntoIterator<Item = String>>(lines: I) -> Self {
        Self(Vec::from_iter(lines))
    }
}

impl Snapshot {
    /// A change, with a line for each of its differences.
    pub fn show(change: &Change) -> String {
        let mut text = format!("{:?} {}: {}", change.action, change.resource, change.reason);
        for it in &change.differences {
            let [from, to] = [&it.from, &it.to].map(|value| value.as_deref().unwrap_or("-"));
            _ = write!(text, "\n    {}: {from} > {to}", it.field);
        }
        text
    }

    /// Adds `items`, sorted and then passed through `shorten`, under a heading that names `service`.
    pub fn add(
        &mut self,
        verb: &str,
        service: &Service,
        items: impl Iterator<Item = String>,
        shorten: impl Fn(String) -> String,
    ) {
        let mut items = Vec::from_iter(items);
        items.sort();
        self.0.push(format!("{verb} {}", service.subject()));
        for item in items {
            let item = shorten(item.replace(&service.balancer_name(), "BALANCER"));
            self.0.push(format!("  {item}"));
        }
    }

    /// Asserts that the crate in `folder` has this text under `name`. With `KUBEMOOR_RECORD` set,
    /// the file is rewritten first.
    #[track_caller]
    pub fn assert_pinned(&self, folder: &str, name: &str) -> io::Result<()> {
        let path = Path::new(folder).join("fixtures/snapshots").join(name);
        let actual = self.0.join("\n") + "\n";
        if std::env::var_os("KUBEMOOR_RECORD").is_some() {
            fs::write(&path, &actual)?;
        }
        let pinned = fs::read_to_string(path)?;
        for (line, (actual, pinned)) in (1..).zip(actual.lines().zip(pinned.lines())) {
            assert_eq!(actual, pinned, "{name}:{line}");
        }
        assert_eq!(actual.lines().count(), pinned.lines().count(), "{name}");
        Ok(())
    }
}
