//! A Debian package. Installing it starts nothing, and leaves the kubelet as it is.

use anyhow::Result;
use kubemoor_render::DEFAULT_PLUGIN_DIR;

use crate::{
    DESCRIPTION, PLUGINS, THIRD_PARTY, VERSION,
    archive::{Archive, gzip},
    binary::Binary,
    files_under, licence,
};

pub(crate) fn pack(binary: &Binary, licences: &str) -> Result<Vec<u8>> {
    let mut data = Archive::new(binary.time);
    data.program("usr/bin/kubemoor", &binary.content)?;
    for name in PLUGINS {
        let folder = DEFAULT_PLUGIN_DIR.trim_start_matches('/');
        data.link(&format!("{folder}/{name}"), "../../bin/kubemoor")?;
    }
    data.file("usr/share/doc/kubemoor/copyright", &licence()?)?;
    data.file(
        &format!("usr/share/doc/kubemoor/{THIRD_PARTY}"),
        licences.as_bytes(),
    )?;
    for (name, content) in files_under("deploy/systemd")? {
        // In force, the kubelet's drop-in could rename the Node at its next restart.
        let folder = match name.ends_with(".service") {
            true => "usr/lib/systemd/system",
            false => "usr/share/kubemoor",
        };
        let unit = String::from_utf8(content)?.replace("/usr/local/bin/", "/usr/bin/");
        data.file(&format!("{folder}/{name}"), unit.as_bytes())?;
    }
    let data = data.finish()?;
    let mut control = Archive::new(binary.time);
    control.file("control", control_file(binary, data.len()).as_bytes())?;

    // An ar file: each member has a header of fixed columns, and starts at an even offset.
    let mut package = b"!<arch>\n".to_vec();
    for (name, content) in [
        ("debian-binary", b"2.0\n".to_vec()),
        ("control.tar.gz", gzip(&control.finish()?)?),
        ("data.tar.gz", gzip(&data)?),
    ] {
        let (time, size) = (binary.time, content.len());
        package.extend(format!("{name:<16}{time:<12}0     0     100644  {size:<10}`\n").bytes());
        package.extend(content);
        package.extend((size % 2 == 1).then_some(b'\n'));
    }
    Ok(package)
}

fn control_file(binary: &Binary, installed_bytes: usize) -> String {
    let depends = binary.glibc.as_ref();
    let depends = depends.map(|version| format!("Depends: libc6 (>= {version}), libgcc-s1\n"));
    format!(
        "Package: kubemoor\n\
         Version: {VERSION}\n\
         Architecture: {}\n\
         Maintainer: The kubemoor project\n\
         Installed-Size: {}\n\
         {}Recommends: ca-certificates\n\
         Section: admin\n\
         Priority: optional\n\
         Description: {DESCRIPTION}\n \
         The cloud controller, node agent, boot step and image credential provider\n \
         for AWS, Azure and GCE.\n",
        binary.architecture,
        installed_bytes.div_ceil(1024),
        depends.unwrap_or_default(),
    )
}
