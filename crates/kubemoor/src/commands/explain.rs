//! `kubemoor explain`: why a Node or Service is as it is.

use clap::Args;
use kubemoor_controllers::inspect::Explanation;
use kubemoor_model::Subject;

use crate::{
    inspection::{
        session::SessionFlags,
        text::{Page, Tone},
    },
    runtime,
};

const EXAMPLES: &str = "\
Give it --from, or the flags of the controller that it stands for.

Examples:
  kubemoor explain service/shop/web --from auto
  kubemoor explain node/worker-2 --cloud-provider gce
  kubemoor explain service/shop/web --cloud-provider aws --cloud-config aws.conf -o json";

/// How many backends or balancers are listed before the rest are counted.
const LISTED: usize = 20;

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Explain {
    /// node/NAME or service/NAMESPACE/NAME
    #[arg(value_name = "OBJECT")]
    subject: Subject,

    /// For a Node, read every Service's load balancer. Without this, 10 are read in each AWS or GCE account
    #[arg(long)]
    all_services: bool,

    #[command(flatten)]
    flags: SessionFlags,
}

impl Explain {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        runtime::multi_threaded(async {
            let session = self.flags.open_aloud().await?;
            let opened = &session.opened;
            // Its Nodes would pass for foreign.
            if let Some(unreached) = opened.unreached()?.first() {
                anyhow::bail!("the answer is unknown: {unreached}");
            }
            let explained = opened
                .with_progress(opened.inspector.explain(&self.subject, self.all_services))
                .await;
            let explanation = explained.map_err(anyhow::Error::msg)?;
            self.flags
                .output()
                .print(&explanation, || describe(&explanation))
        })
    }
}

fn describe(explanation: &Explanation) -> String {
    let mut page = Page::new();
    page.heading(explanation.subject.to_string());
    let mut row = |label: &str, values: &[String]| {
        let more = (values.len() > LISTED).then(|| format!("and {} more", values.len() - LISTED));
        for (index, value) in values.iter().take(LISTED).chain(&more).enumerate() {
            page.line(
                Tone::Plain,
                format!("  {:<15}{value}", if index == 0 { label } else { "" }),
            );
        }
    };
    if let Some(node) = &explanation.node {
        row("Owner", &[format!("{}: {}", node.owner, node.owner_reason)]);
        row(
            "Machine",
            &[format!("{}: {}", node.machine, node.machine_reason)],
        );
        row("Still tainted", node.tainted.as_slice());
        row("Route", std::slice::from_ref(&node.route));
        row("Balancers", &node.balancers);
        let unread = (node.unread_services > 0).then(|| {
            let count = node.unread_services;
            format!("the load balancers of {count} more Services, which --all-services reads")
        });
        row("Not read", unread.as_slice());
        row("Drain", node.drain.as_slice());
        row("Deleted if", &node.deletion);
    }
    if let Some(service) = &explanation.service {
        row("Account", service.account.as_slice());
        row("State", std::slice::from_ref(&service.state));
        row("Address", &service.ingress);
        row("Families", &service.ip_families);
        row("Ports", &service.ports);
        row("Open to", service.reachable_from.as_slice());
        row("Resources", &service.resources);
        row("Details", &service.details);
        row("Backends", &service.backends);
        row("Left out", &service.left_out);
    }
    if !explanation.changes.is_empty() {
        page.heading("The controller would");
    }
    for planned in &explanation.changes {
        page.change(&planned.change, planned.destructive);
    }
    page.troubles(&explanation.obstacles, &explanation.unknown);
    page.section(
        "Next step",
        Tone::Plain,
        [format!("{}.", explanation.next_step)],
    );
    page.finish()
}
