package errs

import "regexp"

// TokenPrefix starts every token, so that a token can be recognized in a message.
const TokenPrefix = "coppice_"

// secretPattern matches a token, an S3 access key or an E2B API key. Its groups are the parts that are no secret.
var secretPattern = regexp.MustCompile(
	`(` + TokenPrefix + `[a-z0-9]+_)[a-z0-9]+|([a-z2-7]{16}_)[0-9a-f]{32}|(e2b_)[0-9a-f]{32,}`)

// Redact hides any such secret in a message. People pass them where names go, and errors repeat names.
func Redact(message string) string { return secretPattern.ReplaceAllString(message, "${1}${2}${3}...") }
