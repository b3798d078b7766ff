-- A step whose session may have gained a finding since the last round: it is new, or was then too
-- young to have settled or gone idle.
entry_index >= $sizes[partition + 1]
OR epoch(greatest(received_at, created_at)) >= $began - $settle_s - flag_limit('idle_s')
