-- `places` has a bit for each position of the word, modulo 32: enough to rule out nearly every step in
-- which the words of a phrase don't stand together, at a fraction of the size of a list.
SELECT word, step, count(*)::INTEGER AS times, bit_or(1::UINTEGER << (position & 31)::UINTEGER) AS places
FROM occurrences
GROUP BY word, step
ORDER BY word, step
