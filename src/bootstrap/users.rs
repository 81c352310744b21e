//! The settings of a user account that cloud-init and Ignition read in the same way.

use capstan_api::bootstrap::User;

use crate::{Error, Input};

/// The user's password hash, from the spec or from its Secret.
pub fn password<'a>(user: &'a User, input: &'a Input) -> Result<Option<&'a str>, Error> {
    let invalid = |problem: &str| Error::Invalid(format!("User {} {problem}", user.name));
    let hash = match (&user.passwd, &user.passwd_from) {
        (Some(_), Some(_)) => return Err(invalid("has both passwd and passwdFrom")),
        (None, Some(source)) => Some(
            str::from_utf8(input.read_secret(source)?)
                .map_err(|_| invalid("has a password that is not text"))?,
        ),
        (hash, None) => hash.as_ref().map(|hash| hash.0.as_str()),
    };
    // A hash that was piped into its Secret ends with a line break.
    Ok(hash.map(str::trim))
}

/// The user's sudoers rule. `false` is cloud-init's way to say "no rule", and as text it would make the sudoers file
/// invalid.
pub fn sudo_rule(user: &User) -> Option<&str> {
    user.sudo.as_deref().filter(|rule| !rule.eq_ignore_ascii_case("false"))
}
