//! The functions of each dialect, and how they are called.

mod builtins;
mod call;
mod casing;
mod compare;
mod constraint;
mod convert;
mod dicts;
mod encodings;
mod json;
mod lists;
mod maths;
mod paths;
mod regexes;
mod semver;
mod strings;

pub use self::call::{Body, Context, Function, Parameter};
pub use self::semver::{Version, method};
use crate::{Dialect, Result};

const GO: [&[Function]; 2] = [builtins::FUNCTIONS, compare::FUNCTIONS];
const SPRIG: [&[Function]; 11] = [
    casing::FUNCTIONS,
    convert::FUNCTIONS,
    dicts::FUNCTIONS,
    encodings::FUNCTIONS,
    json::FUNCTIONS,
    lists::FUNCTIONS,
    maths::FUNCTIONS,
    paths::FUNCTIONS,
    regexes::FUNCTIONS,
    semver::FUNCTIONS,
    strings::FUNCTIONS,
];

/// The sprig functions that are not supported: those for randomness, cryptography, time, the environment and URLs.
const UNSUPPORTED: &str = "ago bcrypt buildCustomCert date dateInZone dateModify date_in_zone date_modify \
    decryptAES derivePassword duration durationRound encryptAES env expandenv genCA genCAWithKey genPrivateKey \
    genSelfSignedCert genSelfSignedCertWithKey genSignedCert genSignedCertWithKey getHostByName htmlDate \
    htmlDateInZone htpasswd mustDateModify mustToDate must_date_modify now randAlpha randAlphaNum randAscii \
    randBytes randInt randNumeric shuffle toDate unixEpoch urlJoin urlParse uuidv4";

pub fn find(name: &str, dialect: Dialect) -> Result<&'static Function> {
    let among = |tables: &[&'static [Function]]| {
        tables.iter().copied().flatten().find(|function| function.name == name)
    };
    // Sprig comes first, as its `slice` replaces Go's.
    match (among(&SPRIG), among(&GO)) {
        (Some(function), _) if dialect == Dialect::Patch => Ok(function),
        (_, Some(function)) => Ok(function),
        (Some(_), _) => Err(format!("function \"{name}\" is sprig's, and only patches have sprig")),
        _ if UNSUPPORTED.split(' ').any(|unsupported| unsupported == name) => {
            Err(format!("function \"{name}\" is in sprig, but Capstan does not support it"))
        }
        _ => Err(format!("function \"{name:.64}\" is not defined")),
    }
}

#[cfg(test)]
pub fn names() -> impl Iterator<Item = &'static str> {
    GO.into_iter().chain(SPRIG).flatten().map(|function| function.name)
}
