//! Telling the cloud from the firmware's DMI tables, with no network.

use std::{io::Read, path::Path};

use kubemoor_input::file;
use kubemoor_model::{Cloud, decode_text};

/// Azure's mark. The vendor and the product are those of any Hyper-V guest.
const AZURE_ASSET_TAG: &str = "7783-7084-3265-9085-8269-3286-77";
const FIELD_LIMIT: u64 = 256;

/// The cloud that the files in `dmi_dir` name. A file that is absent or unreadable names none.
pub fn detect(dmi_dir: &Path) -> Option<Cloud> {
    recognise(|name| field(&dmi_dir.join(name)).unwrap_or_default())
}

fn field(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    let mut start = file::open(path).ok()?.take(FIELD_LIMIT);
    start.read_to_end(&mut bytes).ok()?;
    // Firmware that was never filled in holds any bytes, and must not stop a machine's boot.
    let text = decode_text(&bytes)
        .inspect_err(|error| tracing::warn!("{} names no cloud, as it {error}", path.display()));
    Some(text.ok()?.trim().to_lowercase())
}

fn recognise(field: impl Fn(&str) -> String) -> Option<Cloud> {
    let vendor = field("sys_vendor");
    let product = field("product_name");
    let asset_tag = field("chassis_asset_tag");
    if asset_tag == AZURE_ASSET_TAG {
        return Some(Cloud::Azure);
    }
    // The vendor "Google" alone could be a laptop.
    if product == "google compute engine" || product == "google" {
        return Some(Cloud::Gce);
    }
    let marks = [&vendor, &product, &asset_tag];
    if marks.iter().any(|mark| mark.starts_with("openstack")) {
        return Some(Cloud::OpenStack);
    }
    let on_nitro = vendor == "amazon ec2" || field("bios_vendor") == "amazon ec2";
    let on_xen = || {
        field("bios_version").ends_with(".amazon")
            || (vendor == "xen" && field("product_uuid").starts_with("ec2"))
    };
    (on_nitro || on_xen()).then_some(Cloud::Aws)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detected(fields: &[(&str, &str)]) -> Option<Cloud> {
        let folder = tempfile::tempdir().unwrap();
        for (name, value) in fields {
            std::fs::write(folder.path().join(name), format!("{value}\n")).unwrap();
        }
        detect(folder.path())
    }

    #[test]
    fn each_cloud_is_known_by_its_mark() {
        for (name, value, cloud) in [
            ("sys_vendor", "Amazon EC2", Cloud::Aws),
            ("bios_version", "4.11.amazon", Cloud::Aws),
            ("chassis_asset_tag", AZURE_ASSET_TAG, Cloud::Azure),
            ("product_name", "Google Compute Engine", Cloud::Gce),
            ("product_name", "OpenStack Nova", Cloud::OpenStack),
            ("product_name", "OpenStack Compute", Cloud::OpenStack),
        ] {
            assert_eq!(detected(&[(name, value)]), Some(cloud), "{value}");
        }
    }

    #[test]
    fn a_byte_order_mark_or_a_broken_field_hides_no_cloud() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("sys_vendor"), "\u{feff}Amazon EC2\r\n").unwrap();
        std::fs::write(folder.path().join("product_name"), [0xff; 9]).unwrap();
        assert_eq!(detect(folder.path()), Some(Cloud::Aws));
    }

    #[test]
    fn lookalikes_are_no_cloud() {
        for (vendor, name, value) in [
            ("Microsoft Corporation", "product_name", "Virtual Machine"),
            ("Google", "product_name", "Eve"),
            (
                "QEMU",
                "product_uuid",
                "ec2f1a90-0000-4000-8000-000000000000",
            ),
        ] {
            assert_eq!(detected(&[("sys_vendor", vendor), (name, value)]), None);
        }
        assert_eq!(detected(&[]), None);
    }
}
