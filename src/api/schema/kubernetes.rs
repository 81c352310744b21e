//! Schemas of the types that are not declared with `object!`.

use k8s_openapi::api::core::v1::{NodeSystemInfo, ObjectReference};
use serde_json::json;

use super::{HasSchema, Schema};
use crate::api::conditions::{Condition, Conditions, LegacyCondition, LegacyConditions, Truth};
use crate::api::{IntOrString, ObjectMeta, Time};

fn described<T: HasSchema>(description: &str) -> Schema {
    T::schema().describe(&[description])
}

fn text(description: &str) -> Schema {
    described::<String>(description)
}

/// The API server supplies this schema, and refuses even a description for it.
impl HasSchema for ObjectMeta {
    fn schema() -> Schema {
        Schema::of_type("object")
    }
}

impl HasSchema for Time {
    fn schema() -> Schema {
        String::schema().with("format", "date-time")
    }
}

impl HasSchema for IntOrString {
    fn schema() -> Schema {
        Schema::default()
            .with("anyOf", json!([{ "type": "integer" }, { "type": "string" }]))
            .with("x-kubernetes-int-or-string", true)
    }
}

impl HasSchema for ObjectReference {
    fn schema() -> Schema {
        Schema::of_type("object")
            .atomic()
            .optional("apiVersion", text("The object's group and version."))
            .optional("kind", text("The object's kind."))
            .optional("namespace", text("The object's namespace."))
            .optional("name", text("The object's name."))
            .optional("uid", text("The object's UID."))
            .optional("resourceVersion", text("The revision of the object that is meant."))
            .optional("fieldPath", text("The part of the object that is meant."))
    }
}

impl HasSchema for NodeSystemInfo {
    fn schema() -> Schema {
        let swap = Schema::of_type("object")
            .describe(&["The host's swap space."])
            .optional("capacity", described::<i64>("Its size in bytes."));
        Schema::of_type("object")
            .required("architecture", text("The processor architecture, such as amd64."))
            .required("bootID", text("Changes each time the host boots."))
            .required("containerRuntimeVersion", text("The container runtime and its version."))
            .required("kernelVersion", text("The kernel's release."))
            .required("kubeProxyVersion", text("No longer filled in by current kubelets."))
            .required("kubeletVersion", text("The kubelet's version."))
            .required("machineID", text("The content of the host's /etc/machine-id."))
            .required("operatingSystem", text("The family of operating system, such as linux."))
            .required("osImage", text("The distribution and its release."))
            .required("systemUUID", text("The UUID in the host's firmware."))
            .optional("swap", swap)
    }
}

impl HasSchema for Truth {
    fn schema() -> Schema {
        text("Whether the condition holds.").one_of(&["True", "False", "Unknown"])
    }
}

const TYPE: &str = "What the condition is about.";
const REASON: &str = "The cause, as one word for programs.";
const MESSAGE: &str = "The cause, for people.";
const TRANSITION: &str = "When the status last changed.";

impl HasSchema for Condition {
    fn schema() -> Schema {
        Schema::of_type("object")
            .required("type", text(TYPE).condition_type().without("minLength"))
            .required("status", Truth::schema())
            .required("reason", text(REASON).len(1, 1024).pattern("^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"))
            .required("message", text(MESSAGE).max_len(32_768))
            .required("lastTransitionTime", described::<Time>(TRANSITION))
            .optional("observedGeneration", described::<i64>("The generation that this describes.").min(0))
    }
}

impl HasSchema for Conditions {
    fn schema() -> Schema {
        described::<Vec<Condition>>("The object's state, one aspect at a time.")
            .max_items(32)
            .keyed(&["type"])
    }
}

impl HasSchema for LegacyCondition {
    fn schema() -> Schema {
        Schema::of_type("object")
            .required("type", text(TYPE).len(1, 256))
            .required("status", Truth::schema().without("enum"))
            .optional("severity", text("How bad a False status is: Info, Warning or Error.").max_len(32))
            .optional("reason", text(REASON).len(1, 256))
            .optional("message", text(MESSAGE).len(1, 10_240))
            .required("lastTransitionTime", described::<Time>(TRANSITION))
    }
}

impl HasSchema for LegacyConditions {
    fn schema() -> Schema {
        described::<Vec<LegacyCondition>>("The conditions that v1beta1 clients see.")
            .without("x-kubernetes-list-type")
    }
}
