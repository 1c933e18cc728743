//! The paths in the images, and the log wrapper.

use anyhow::{Result, ensure};
use kubemoor_lab::Signal;

use super::image::Container;

const CONTROLLER: &str = "--cluster-name";
const NODE_MANAGER: &str = "--node-name";

/// Where upstream's Docker, Bazel and ko builds have their programs, and where OpenShift's have.
const PATHS: [(&str, &str); 10] = [
    ("/bin/aws-cloud-controller-manager", CONTROLLER),
    ("/ko-app/aws-cloud-controller-manager", CONTROLLER),
    ("/cloud-controller-manager", CONTROLLER),
    ("/ko-app/cloud-controller-manager", CONTROLLER),
    ("/usr/local/bin/cloud-controller-manager", CONTROLLER),
    ("/usr/local/bin/cloud-node-manager", NODE_MANAGER),
    ("/bin/azure-cloud-controller-manager", CONTROLLER),
    ("/bin/azure-cloud-node-manager", NODE_MANAGER),
    ("/bin/gcp-cloud-controller-manager", CONTROLLER),
    ("/go-runner", "--also-stdout"),
];

#[tokio::test]
async fn every_path_of_upstreams_is_the_right_program() -> Result<()> {
    let container = Container::new(false).await?;
    for (path, flag) in PATHS {
        let output = container.program(Some(path), &["--help"]).output().await?;
        let help = output.stdout + &output.stderr;
        ensure!(help.contains(flag), "{path} says: {help}");
    }
    Ok(())
}

#[tokio::test]
async fn the_log_wrapper_sends_output_where_its_flags_say() -> Result<()> {
    let container = Container::new(true).await?;
    for (flags, file, stdout, stderr) in [
        ("", "", "out\nerr\n", ""),
        ("--redirect-stderr=false", "", "out\n", "err\n"),
        ("--log-file=/log", "out\nerr\n", "", ""),
        (
            "-log-file /log -also-stdout",
            "out\nerr\n",
            "out\nerr\n",
            "",
        ),
        (
            "--log-file=/log --redirect-stderr=false",
            "out\n",
            "",
            "err\n",
        ),
    ] {
        container.write("/log", "earlier\n")?;
        let command = ["sh", "-c", "echo out; echo err >&2; exit 7"];
        let args: Vec<_> = flags.split_whitespace().chain(command).collect();
        let wrapper = container.program(Some("/go-runner"), &args);
        let output = wrapper.output().await?;
        assert_eq!(output.code, Some(7), "{flags}");
        assert_eq!([output.stdout, output.stderr], [stdout, stderr], "{flags}");
        assert_eq!(container.read("/log")?, format!("earlier\n{file}"));
    }
    for (args, code, cause) in [
        (
            &["--log-file=/absent/log", "sh"][..],
            1,
            "cannot open --log-file=/absent/log",
        ),
        (&["/absent"], 1, "cannot run /absent"),
        (&["--also-stdout"], 2, "the command"),
    ] {
        let wrapper = container.program(Some("/go-runner"), args);
        let output = wrapper.output().await?;
        assert_eq!(output.code, Some(code), "{args:?}");
        assert!(output.stderr.contains(cause), "{}", output.stderr);
    }
    Ok(())
}

#[tokio::test]
async fn the_log_wrapper_passes_on_signals() -> Result<()> {
    let container = Container::new(true).await?;
    let script = "trap 'exit 11' HUP; trap 'exit 12' INT; trap 'exit 13' QUIT; echo ready >&2
        while :; do :; done";
    for (signal, code) in [
        (Signal::HUP, 11),
        (Signal::INT, 12),
        (Signal::QUIT, 13),
        (Signal::TERM, 128 + 15),
    ] {
        let args = ["--redirect-stderr=false", "sh", "-c", script];
        let wrapper = container.program(None, &args).spawn()?;
        wrapper.wait_for_log("ready").await?;
        wrapper.signal(signal)?;
        assert_eq!(wrapper.wait().await?.code, Some(code));
    }
    Ok(())
}
