//! The functions of each dialect, and how they are called.

mod builtins;
mod call;
mod casing;
mod certificates;
mod ciphers;
mod compare;
mod constraint;
mod convert;
mod dicts;
mod encodings;
mod json;
mod lists;
mod maths;
mod passwords;
mod paths;
mod regexes;
mod semver;
mod strings;
mod time;
mod urls;

pub use self::call::{Body, Context, Function, Parameter};
pub use self::semver::Version;
pub use self::time::Time;
use crate::value::Value;
use crate::{Dialect, Result};

const GO: [&[Function]; 2] = [builtins::FUNCTIONS, compare::FUNCTIONS];
const SPRIG: [&[Function]; 16] = [
    casing::FUNCTIONS,
    certificates::FUNCTIONS,
    ciphers::FUNCTIONS,
    convert::FUNCTIONS,
    dicts::FUNCTIONS,
    encodings::FUNCTIONS,
    json::FUNCTIONS,
    lists::FUNCTIONS,
    maths::FUNCTIONS,
    passwords::FUNCTIONS,
    paths::FUNCTIONS,
    regexes::FUNCTIONS,
    semver::FUNCTIONS,
    strings::FUNCTIONS,
    time::FUNCTIONS,
    urls::FUNCTIONS,
];

/// The functions that Cluster API offers whose result is random or depends on the clock.
const UNSTEADY: &str = "ago bcrypt encryptAES genCA genCAWithKey genPrivateKey genSelfSignedCert \
    genSelfSignedCertWithKey genSignedCert genSignedCertWithKey htpasswd randInt shuffle";
/// The functions of sprig that Cluster API does not offer.
const WITHHELD: &str = "date dateInZone dateModify date_in_zone date_modify env expandenv getHostByName htmlDate \
    htmlDateInZone now randAlpha randAlphaNum randAscii randBytes randNumeric uuidv4";

pub fn find(name: &str, dialect: Dialect) -> Result<&'static Function> {
    let among = |tables: &[&'static [Function]]| {
        tables.iter().copied().flatten().find(|function| function.name == name)
    };
    let is_listed = |names: &str| names.split(' ').any(|listed| listed == name);
    // Sprig comes first, as its `slice` replaces Go's.
    match (among(&SPRIG), among(&GO)) {
        (Some(function), _) if dialect == Dialect::Patch => Ok(function),
        (_, Some(function)) => Ok(function),
        (Some(_), _) => Err(format!("function \"{name}\" is sprig's, and only patches have sprig")),
        _ if is_listed(UNSTEADY) => Err(format!(
            "function \"{name}\" gives a new result each time, so every reconcile would replace Machines"
        )),
        _ if is_listed(WITHHELD) => {
            Err(format!("function \"{name}\" is in sprig, but Cluster API leaves it out"))
        }
        _ => Err(format!("function \"{name:.64}\" is not defined")),
    }
}

pub fn method(receiver: &Value, name: &str) -> Option<&'static Function> {
    match receiver {
        Value::Version(version) => semver::method(version, name),
        _ => receiver.as_time().and(time::METHODS.iter().find(|method| method.name == name)),
    }
}

#[cfg(test)]
pub fn names() -> impl Iterator<Item = &'static str> {
    GO.into_iter().chain(SPRIG).flatten().map(|function| function.name)
}
