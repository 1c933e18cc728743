//! What GCE does to a controller.

use kubemoor_sim::gce::Gce;

use super::any_cloud;

cases!(Gce:
    any_cloud::a_restarted_machine_loses_its_taints,
    any_cloud::a_service_that_was_never_built_can_be_deleted,
);
