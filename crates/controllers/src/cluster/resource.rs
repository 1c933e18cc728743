//! Letting kube watch our own small types.

/// Implements [`kube::Resource`] for a type of the core API group that has a field `meta`.
macro_rules! core_resource {
    ($type:ty: $kind:literal, $plural:literal, $scope:ty) => {
        const _: () = {
            use std::borrow::Cow;

            use kube::api::ObjectMeta;

            impl kube::Resource for $type {
                type DynamicType = ();
                type Scope = $scope;

                fn kind((): &()) -> Cow<'_, str> {
                    $kind.into()
                }

                fn group((): &()) -> Cow<'_, str> {
                    "".into()
                }

                fn version((): &()) -> Cow<'_, str> {
                    "v1".into()
                }

                fn plural((): &()) -> Cow<'_, str> {
                    $plural.into()
                }

                fn meta(&self) -> &ObjectMeta {
                    &self.meta
                }

                fn meta_mut(&mut self) -> &mut ObjectMeta {
                    &mut self.meta
                }
            }
        };
    };
}

pub(crate) use core_resource;
