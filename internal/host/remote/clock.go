package remote

import "time"

// maxSkew is how far this machine's clock may be from the server's, and still date the changes that it answers.
const maxSkew = time.Second

// noteClock takes the time at which the server answered a request. A merge compares the times of files with the
// server's clock, so a client whose clock is wrong must not date files by it.
func (s *session) noteClock(unixNano int64, asked time.Time) {
	answered, server := time.Now(), time.Unix(0, unixNano)
	if unixNano == 0 || server.After(asked.Add(-maxSkew)) && server.Before(answered.Add(maxSkew)) {
		s.skew.Store(0)
		return
	}
	s.skew.Store(int64(server.Sub(answered)))
}

// now returns the time for a change, as the server will read it from the request.
func (s *session) now() time.Time { return time.Unix(0, time.Now().UnixNano()+s.skew.Load()) }
