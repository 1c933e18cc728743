//! Whether a config's new text may replace the one in effect. Pure.

use kubemoor_model::{Cloud, gcfg};

/// What `--enable-dynamic-reloading` says.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Reloading {
    Never,
    /// Only JSON, whose closing brace shows that all of it was written.
    #[default]
    WhenWhole,
    Always,
}

/// Why new text is not put into effect.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Veto {
    #[error("it now holds no setting; if that is meant, restart the process")]
    Empty,
    #[error(
        "it changed, but a cut {0} file can't be told from a whole one; restart the process, or \
         give --enable-dynamic-reloading=true"
    )]
    MayBeCut(&'static str),
}

impl Reloading {
    pub(super) fn of_flag(value: Option<bool>) -> Self {
        match value {
            Some(false) => Self::Never,
            None => Self::WhenWhole,
            Some(true) => Self::Always,
        }
    }

    /// Text that is no valid config passes, as connecting refuses it with a better message. An
    /// empty `azure.json` is such text.
    pub(super) fn admit(self, cloud: Cloud, text: &[u8]) -> Result<(), Veto> {
        let open_ended = if cloud == Cloud::Azure {
            kubemoor_azure::may_be_cut(text).then_some("YAML")
        } else {
            match gcfg::File::parse("", text) {
                Ok(file) if file.is_empty() => return Err(Veto::Empty),
                parsed => parsed.is_ok().then_some("INI"),
            }
        };
        match open_ended {
            Some(format) if self != Self::Always => Err(Veto::MayBeCut(format)),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ini_file_is_taken_only_on_request_and_never_without_a_setting() {
        for cloud in [Cloud::Aws, Cloud::Gce] {
            let admit = |flag, text: &str| Reloading::of_flag(flag).admit(cloud, text.as_bytes());
            for empty in ["", " \r\n", "\u{feff}", "; made\n# by hand\n", "[Global]\n"] {
                assert_eq!(admit(Some(true), empty), Err(Veto::Empty));
                assert_eq!(admit(None, empty), Err(Veto::Empty));
            }
            assert_eq!(admit(None, "[Global]\nZone=a"), Err(Veto::MayBeCut("INI")));
            assert_eq!(admit(Some(true), "[Global]\nZone=a"), Ok(()));
        }
    }

    #[test]
    fn azures_yaml_is_taken_only_on_request() {
        let admit =
            |flag, text: &str| Reloading::of_flag(flag).admit(Cloud::Azure, text.as_bytes());
        assert_eq!(admit(None, "// ours\n{\"location\": \"a\"}"), Ok(()));
        assert_eq!(admit(None, "location: a\n"), Err(Veto::MayBeCut("YAML")));
        assert_eq!(admit(Some(true), "location: a\n"), Ok(()));
    }
}
