package coppicev1

// TenantHeader names the tenant that an administrator's request is for. A token goes in
// "Authorization", after "Bearer".
const TenantHeader = "Coppice-Tenant"
