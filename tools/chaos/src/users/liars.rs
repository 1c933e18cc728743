//! Nodes that say what isn't so. Each aims at its cloud's first Node, which always runs.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use kube::api::{DeleteParams, PostParams};
use kubemoor_lab::NodeFixture;
use kubemoor_sim::NextHop;

use super::{EXCLUDED, Users, insist, spec::network_of};
use crate::{
    script::{FalseBlock, Lie, Mark},
    truth::Liar,
};

impl Users<'_> {
    pub(super) async fn lie(&self, cloud: usize, number: usize, lie: Lie) -> Result<()> {
        let (account, victim) = (&self.stage.accounts[cloud], self.host(cloud).machine);
        let hop = NextHop::Machine(victim.node_name.clone());
        let routed = account
            .cloud
            .routes()
            .into_iter()
            .find(|it| it.next_hop == hop);
        let mark = match lie {
            Lie::Address { mark, .. } => mark,
            _ => Mark::Nothing,
        };
        // Of two Nodes that come at once with one block, nothing shows which lies.
        let (Some(routed), Some(aim)) = (routed, self.aim(cloud, mark, false).await) else {
            tracing::info!("the liar finds nothing to aim at");
            return Ok(());
        };
        let mut liar = Liar {
            cloud,
            name: format!("impostor-{number}"),
            has_machine: !matches!(lie, Lie::Machine { .. }),
            block: None,
        };
        let mut id = victim.provider_id.clone();
        if liar.has_machine {
            let machine = account.add_machine()?;
            (liar.name, id) = (machine.node_name, machine.provider_id);
        }
        let mut node = NodeFixture::new(&liar.name).provider_id(&id);
        match lie {
            Lie::Block(block) => {
                let block = false_block(block, routed.destination.parse()?, victim.primary_ip)?;
                (node, liar.block) = (node.pod_cidr(&block.to_string()), Some(block));
            }
            Lie::Machine { is_ready: true } => node = node.label(EXCLUDED, "true"),
            Lie::Machine { .. } => node = node.label(EXCLUDED, "true").initialized().not_ready(),
            Lie::Address { is_excluded, .. } => {
                let address = aim.address.parse().unwrap_or(victim.primary_ip);
                // With the agent's mark, the controller leaves the addresses as they are.
                node = (node
                    .initialized()
                    .address("InternalIP", &address.to_string()))
                .annotation("kubemoor.io/addresses-kept-by", "agent");
                if is_excluded {
                    node = node.label(EXCLUDED, "true");
                }
            }
        }
        tracing::info!(
            "liar {number} is {}, with {:?} {}",
            liar.name,
            liar.block,
            aim.address
        );
        self.truth.borrow_mut().liars.insert(number, liar);
        let node = serde_json::from_value(node.json().clone())?;
        insist(async || self.nodes.create(&PostParams::default(), &node).await).await
    }

    pub(super) async fn recant(&self, number: usize) -> Result<()> {
        let Some(liar) = self.truth.borrow().liars.get(&number).cloned() else {
            return Ok(());
        };
        if liar.has_machine {
            self.stage.accounts[liar.cloud]
                .cloud
                .delete_machine(&liar.name)?;
        }
        insist(async || {
            self.nodes
                .delete(&liar.name, &DeleteParams::default())
                .await
        })
        .await
    }
}

fn false_block(kind: FalseBlock, anothers: IpNet, address: IpAddr) -> Result<IpNet> {
    Ok(match kind {
        FalseBlock::Everything => "0.0.0.0/0".parse()?,
        FalseBlock::AroundTheCluster => IpNet::new(anothers.addr(), 14)?.trunc(),
        FalseBlock::Anothers => anothers,
        FalseBlock::HalfOfAnothers => IpNet::new(anothers.addr(), anothers.prefix_len() + 1)?,
        FalseBlock::NodesNetwork => network_of(&address).parse()?,
    })
}
