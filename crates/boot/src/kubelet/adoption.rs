//! The names that a machine has outside its environment file.

use std::path::{Path, PathBuf};

use x509_parser::pem::Pem;

use super::{NODE_NAME, PROVIDER_ID, naming::Remembered};
use crate::{BootError, files};

/// The kubelet drop-ins that older releases of OpenShift wrote.
const DROP_INS: [&str; 3] = [
    "20-aws-node-name.conf",
    "20-aws-providerid.conf",
    "20-openstack-node-name.conf",
];

pub(super) fn from_drop_ins(folder: &Path) -> Result<Remembered, BootError> {
    let mut found = Remembered::default();
    for name in DROP_INS {
        let text = files::read_text(&folder.join(name))?;
        // To systemd a carriage return ends a line too.
        let settings = text
            .split(['\n', '\r'])
            .filter_map(|line| line.split_once('='));
        let lists =
            settings.filter_map(|(key, list)| (key.trim() == "Environment").then_some(list));
        for word in lists.flat_map(str::split_whitespace) {
            match word.trim_matches(['"', '\'']).split_once('=') {
                Some((NODE_NAME, value)) => found.node_name = value.to_owned(),
                Some((PROVIDER_ID, value)) => found.provider_id = value.to_owned(),
                _ => {}
            }
        }
    }
    Ok(found)
}

/// The last `--hostname-override` in environment files that hold flags for the kubelet.
pub(super) fn overriding_name(paths: &[PathBuf]) -> Result<Option<String>, BootError> {
    let mut found = None;
    for path in paths {
        let text = files::read_text(path)?;
        let lines = text.lines().map(str::trim_start);
        let mut words = lines
            .filter(|line| !line.starts_with(['#', ';']))
            .flat_map(|line| line.split([' ', '\t', '=', '"', '\'', '\\']))
            .filter(|word| !word.is_empty());
        while words.any(|word| word == "--hostname-override") {
            found = words.next().map(str::to_owned);
        }
    }
    Ok(found)
}

/// The Node that the kubelet's client certificate is for, if it has one.
pub(super) fn certified_name(path: &Path) -> Result<Option<String>, BootError> {
    let text = files::read_text(path)?;
    let mut blocks = Pem::iter_from_buffer(text.as_bytes()).map_while(Result::ok);
    Ok(blocks.find_map(|block| {
        let certificate = block.parse_x509().ok()?;
        let user = certificate
            .subject()
            .iter_common_name()
            .next()?
            .as_str()
            .ok()?;
        user.strip_prefix("system:node:").map(str::to_owned)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_in_is_read_as_systemd_reads_it() {
        let folder = tempfile::tempdir().unwrap();
        for text in [
            "[Service]\rEnvironment=\"KUBELET_NODE_NAME=old\"\r",
            "[Service]\r\nEnvironment = A=1 'KUBELET_NODE_NAME=old'\r\n#Environment=KUBELET_NODE_NAME=x",
        ] {
            std::fs::write(folder.path().join(DROP_INS[0]), text).unwrap();
            assert_eq!(from_drop_ins(folder.path()).unwrap().node_name, "old");
        }
    }
}
