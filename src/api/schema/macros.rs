//! The macros that the parent module describes.

/// Declares structs with public fields, their JSON form and their schemas.
macro_rules! object {
    ($($(#[doc = $doc:literal])* pub struct $name:ident $([$($rules:tt)*])? { $($fields:tt)* })*) => {
        $($crate::api::schema::object!(@fields ([$($doc)*] $name [$($($rules)*)?]) [] $($fields)*);)*
    };

    // The next three arms each move one field to the list in brackets, in a form common to all.
    (@fields $head:tt [$($done:tt)*] $(#[doc = $doc:literal])*
        required $field:ident $(as $json:literal)?: $type:ty $([$($rules:tt)*])?, $($rest:tt)*
    ) => {
        $crate::api::schema::object!(@fields $head [$($done)* {
            Required () [$($doc)*] $field [$($json)?] $type [$($($rules)*)?]
        }] $($rest)*);
    };
    (@fields $head:tt [$($done:tt)*] $(#[doc = $doc:literal])*
        $field:ident $(as $json:literal)?: $type:ty $([$($rules:tt)*])?, $($rest:tt)*
    ) => {
        $crate::api::schema::object!(@fields $head [$($done)* {
            Optional (skip_serializing_if = "crate::api::schema::is_default")
            [$($doc)*] $field [$($json)?] $type [$($($rules)*)?]
        }] $($rest)*);
    };
    (@fields $head:tt [$($done:tt)*] ..$field:ident: $type:ty, $($rest:tt)*) => {
        $crate::api::schema::object!(@fields $head [$($done)* {
            Flattened (flatten) [] $field [] $type []
        }] $($rest)*);
    };

    (@fields ([$($doc:literal)*] $name:ident $rules:tt) [$({
        $presence:ident ($($serde:tt)*) [$($field_doc:literal)*] $field:ident [$($json:literal)?] $type:ty
        [$($field_rules:tt)*]
    })*]) => {
        $(#[doc = $doc])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            $(
                $(#[doc = $field_doc])*
                #[serde($(rename = $json,)? $($serde)*)]
                pub $field: $type,
            )*
        }

        impl $crate::api::schema::HasSchema for $name {
            fn schema() -> $crate::api::schema::Schema {
                use $crate::api::schema::{HasSchema, Presence, Schema, object};
                let schema = Schema::of_type("object").describe(&[$($doc),*]);
                $(
                    let field = <$type as HasSchema>::schema().describe(&[$($field_doc),*]);
                    let field = object!(@constrain field [$($field_rules)*]);
                    let schema = Presence::$presence.add(schema, stringify!($field), &[$($json)?], field);
                )*
                object!(@constrain schema $rules)
            }
        }
    };

    (@constrain $schema:ident [$($method:ident $(($($argument:expr),* $(,)?))?),* $(,)?]) => {
        $schema$(.$method($($($argument),*)?))*
    };
}

/// Declares enums that are strings in JSON. The first variant is the `Default`.
macro_rules! choice {
    ($($(#[doc = $doc:literal])* pub enum $name:ident {
        $($(#[doc = $variant_doc:literal])* $variant:ident $(= $json:literal)?),+ $(,)?
    })*) => {$(
        $(#[doc = $doc])*
        #[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[doc = $variant_doc])* $(#[serde(rename = $json)])? $variant,)+
            /// A value from a newer schema. It must not make the whole object unreadable.
            #[serde(untagged)]
            Other(String),
        }

        impl $name {
            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$variant => [$($json,)? stringify!($variant)][0],)+
                    Self::Other(value) => value,
                }
            }
        }

        impl Default for $name {
            fn default() -> Self {
                let [first, ..] = [$(Self::$variant),+];
                first
            }
        }

        impl $crate::api::schema::HasSchema for $name {
            fn schema() -> $crate::api::schema::Schema {
                $crate::api::schema::Schema::of_type("string")
                    .describe(&[$($doc),*])
                    .one_of(&[$(Self::$variant.as_str()),+])
            }
        }
    )*};
}

pub(crate) use {choice, object};
