//! Sprig's `derivePassword`, which is the Master Password algorithm.

use aws_lc_rs::hmac;

use super::call::Parameter::{Text, Uint32};
use super::call::{Call, Function, fixed};
use crate::Result;
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[fixed("derivePassword", &[Uint32, Text, Text, Text, Text], derive)];

/// scrypt is slow and large by design. It takes this much memory, for about as long as `STEPS` take.
const MEMORY_BYTES: usize = 32 << 20;
const STEPS: usize = 2_000_000;
/// A rendering's own limit is below `STEPS`, so it is charged less, which allows it three passwords.
const STEPS_OF_RENDERING: usize = 250_000;

fn derive(call: &Call) -> Result<Value> {
    let Value::Int(counter, _) = call.any(0) else { return Err("the counter must be a number".into()) };
    let (kind, password, user, site) = (call.bytes(1)?, call.bytes(2)?, call.bytes(3)?, call.bytes(4)?);
    let Some(shapes) = shapes(kind) else {
        // Sprig gives this as the result, and not as an error.
        return Ok(Value::string([b"cannot find password template ", &**kind].concat()));
    };
    call.budget.spend(STEPS_OF_RENDERING)?;
    capstan_limits::spend(STEPS - STEPS_OF_RENDERING)?;
    capstan_limits::require(MEMORY_BYTES)?;
    let key = capstan_limits::blocking(|| user_key(password, user)).ok_or("the key cannot be derived")?;
    Ok(Value::string(site_password(&key, site, *counter as u32, shapes)))
}

fn scoped(name: &[u8]) -> Vec<u8> {
    [b"com.lyndir.masterpassword", &(name.len() as u32).to_be_bytes()[..], name].concat()
}

fn user_key(password: &[u8], user: &[u8]) -> Option<[u8; 64]> {
    let mut key = [0; 64];
    scrypt::scrypt(password, &scoped(user), &scrypt::Params::new(15, 8, 2).ok()?, &mut key).ok()?;
    Some(key)
}

/// The first byte of the site's seed picks a shape, and each further byte picks a character.
fn site_password(key: &[u8], site: &[u8], counter: u32, shapes: &str) -> Vec<u8> {
    let message = [scoped(site), counter.to_be_bytes().into()].concat();
    let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &message);
    let mut picks = seed.as_ref().iter().map(|byte| usize::from(*byte));
    let shape = shapes.split(' ').cycle().nth(picks.next().unwrap_or(0)).unwrap_or_default();
    shape.chars().zip(picks).filter_map(|(class, pick)| alphabet(class).bytes().cycle().nth(pick)).collect()
}

/// The shapes that each kind of password can have. A letter stands for an [`alphabet`].
fn shapes(kind: &[u8]) -> Option<&'static str> {
    Some(match kind {
        b"pin" => "nnnn",
        b"short" => "Cvcn",
        b"basic" => "aaanaaan aannaaan aaannaaa",
        b"medium" => "CvcnoCvc CvcCvcno",
        b"long" => {
            "CvcvnoCvcvCvcv CvcvCvcvnoCvcv CvcvCvcvCvcvno CvccnoCvcvCvcv CvccCvcvnoCvcv CvccCvcvCvcvno \
             CvcvnoCvccCvcv CvcvCvccnoCvcv CvcvCvccCvcvno CvcvnoCvcvCvcc CvcvCvcvnoCvcc CvcvCvcvCvccno \
             CvccnoCvccCvcv CvccCvccnoCvcv CvccCvccCvcvno CvcvnoCvccCvcc CvcvCvccnoCvcc CvcvCvccCvccno \
             CvccnoCvcvCvcc CvccCvcvnoCvcc CvccCvcvCvccno"
        }
        b"maximum" => "anoxxxxxxxxxxxxxxxxx axxxxxxxxxxxxxxxxxno",
        _ => return None,
    })
}

fn alphabet(class: char) -> &'static str {
    match class {
        'n' => "0123456789",
        'v' => "aeiou",
        'c' => "bcdfghjklmnpqrstvwxyz",
        'C' => "BCDFGHJKLMNPQRSTVWXYZ",
        'o' => "@&%?,=[]_:-+*$#!'^~;()/.",
        'a' => "AEIOUaeiouBCDFGHJKLMNPQRSTVWXYZbcdfghjklmnpqrstvwxyz",
        _ => "AEIOUaeiouBCDFGHJKLMNPQRSTVWXYZbcdfghjklmnpqrstvwxyz0123456789!@#$%^&*()",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The passwords are Go's. The key is derived once, because scrypt takes seconds in a debug build.
    #[test]
    fn each_kind_of_password_is_spelled_as_in_go() {
        let key = user_key(b"secret", b"ada").unwrap();
        let recorded = include_str!("../recorded/passwords.txt");
        for line in recorded.lines() {
            let [kind, counter, expected] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
            let shapes = shapes(kind.as_bytes()).unwrap();
            let password = site_password(&key, b"example.com", counter.parse().unwrap(), shapes);
            assert_eq!(String::from_utf8(password).unwrap(), expected, "{line}");
        }
    }
}
